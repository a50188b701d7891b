---
# It names the release to leave, so that it can be repeated, and spares the machines that a rollout never reached.
- name: Find the release to take back
  ansible.builtin.import_tasks: find_release.yml

- name: Take the release back
  when: seamless_found.current == seamless_release
  vars:
    seamless_wanted: "{{ seamless_found.previous if seamless_found.passed == seamless_release else seamless_found.passed }}"
  block:
    - name: Refuse without an earlier release
      ansible.builtin.fail:
        msg: "{{ seamless_release }} is the only release that this machine has run. uninstall.yml removes it."
      when: seamless_wanted == ''

    - name: Restore the earlier release's configuration
      ansible.builtin.copy:
        src: "{{ seamless_root }}/releases/{{ seamless_wanted }}/seamless.toml"
        remote_src: true
        dest: "{{ seamless_config }}"
        mode: "0644"
      register: seamless_configured

    - name: Go over to the earlier release
      ansible.builtin.include_tasks: switch_or_return.yml

- name: Say what stays
  ansible.builtin.debug:
    msg: "This machine runs {{ seamless_found.current or 'no release' }}, and not {{ seamless_release }}, so it stays as it is."
  when: seamless_found.current != seamless_release
