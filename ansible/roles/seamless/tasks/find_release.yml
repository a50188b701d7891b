---
- name: Look at the package or the wheel
  ansible.builtin.stat:
    path: "{{ seamless_package or seamless_wheel }}"
    checksum_algorithm: sha256
    follow: true
  delegate_to: localhost
  become: false
  register: seamless_release_file

- name: Refuse a package that is not SEaMLESS's
  ansible.builtin.assert:
    that:
      - seamless_package is match('/(.*/)?seamless_[\w.+~-]+_amd64\.deb$')
      - seamless_release_file.stat.isreg | default(false)
      - seamless_wheel == ''
    fail_msg: >-
      seamless_package must be the absolute path of a seamless_*_amd64.deb on the controller, with no seamless_wheel beside
      it, and is "{{ seamless_package }}". `scripts/package` makes one.
    quiet: true
  when: seamless_package != '' or seamless_wheel == ''

- name: Refuse a wheel that is not SEaMLESS's
  ansible.builtin.assert:
    that:
      - seamless_wheel is match('/(.*/)?seamless_vm-[\w.+]+-[\w.-]+\.whl$')
      - seamless_release_file.stat.isreg | default(false)
    fail_msg: >-
      seamless_wheel must be the absolute path of a seamless_vm-*.whl on the controller, and "{{ seamless_wheel }}" is not.
      `python3 -m build --wheel` makes one.
    quiet: true
  when: seamless_wheel != ''
