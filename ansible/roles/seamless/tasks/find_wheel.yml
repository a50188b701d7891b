---
- name: Look at the wheel
  ansible.builtin.stat:
    path: "{{ seamless_wheel }}"
    checksum_algorithm: sha256
    follow: true
  delegate_to: localhost
  become: false
  register: seamless_wheel_file

- name: Refuse a wheel that is not SEaMLESS's
  ansible.builtin.assert:
    that:
      - seamless_wheel is match('/(.*/)?seamless_vm-[\w.+]+-[\w.-]+\.whl$')
      - seamless_wheel_file.stat.isreg | default(false)
    fail_msg: >-
      seamless_wheel must be the absolute path of a seamless_vm-*.whl on the controller, and "{{ seamless_wheel }}" is not.
      `python3 -m build --wheel` makes one.
    quiet: true
