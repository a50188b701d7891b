---
- name: Refuse a daemon that the roles did not install
  ansible.builtin.fail:
    msg: This host has seamless.service, and no release in {{ seamless_root }}. Set seamless_root, or run `seamless install-service --remove`.
  when: "'seamless.service' in seamless_found.units and seamless_found.current == ''"

- name: Wake every VM, and remove the units
  when: seamless_found.current != ''
  environment: "{{ seamless_host_environment }}"
  block:
    - name: Start the daemon, which wakes VMs without loss
      ansible.builtin.systemd_service:
        name: seamless.service
        state: started
      failed_when: false
      when: "'seamless.service' in seamless_found.units"

    - name: See whether it runs
      ansible.builtin.command: systemctl is-active seamless.service  # noqa: command-instead-of-module
      register: seamless_host_state
      changed_when: false
      failed_when: false
      check_mode: false

    # This refuses if the VMs do not fit in memory, and then everything stays.
    - name: Wake every VM
      ansible.builtin.command:
        argv: ["{{ seamless_program }}", wake, --all]
      changed_when: true
      when: seamless_host_state.rc == 0

    - name: Stop the daemon
      ansible.builtin.systemd_service:
        name: "{{ item }}"
        state: stopped
      loop: "{{ ['seamless-wake.service', 'seamless.service'] | select('in', seamless_found.units) | list }}"

    - name: Wake whatever the daemon did not
      ansible.builtin.command:
        argv: ["{{ seamless_program }}", wake, --all, --rescue]
      changed_when: true

    - name: Remove the units
      ansible.builtin.include_role: {name: seamless, tasks_from: remove_unit}
      loop: "{{ ['seamless-wake.service', 'seamless.service'] | select('in', seamless_found.units) | list }}"
      loop_control: {loop_var: seamless_unit}
