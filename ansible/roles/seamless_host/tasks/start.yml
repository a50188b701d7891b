---
- name: Look at the units
  ansible.builtin.command:
    argv: "{{ seamless_host_show_units }}"
  register: seamless_host_before
  changed_when: >-
    ansible_check_mode and (seamless_restart
    or seamless_host_before.stdout_lines | select('in', ['ActiveState=active', 'UnitFileState=enabled']) | list | length != 4)
  check_mode: false

# The units come with the release, so a rollback restores them too. It starts a daemon that is stopped.
- name: Start the daemon
  when: not ansible_check_mode
  block:
    - name: Install the release's units
      ansible.builtin.command:
        argv: ["{{ seamless_program }}", install-service]
      changed_when: false

    - name: See what that changed
      ansible.builtin.command:
        argv: "{{ seamless_host_show_units }}"
      register: seamless_host_after
      changed_when: seamless_host_after.stdout != seamless_host_before.stdout

    # Never seamless-wake.service, whose stopping takes every parked VM to disk.
    - name: Restart the daemon, unless that just happened
      ansible.builtin.systemd_service:
        name: seamless.service
        state: restarted
      when:
        - seamless_restart
        - (seamless_host_after.stdout_lines | select('match', 'InvocationID') | first)
          == (seamless_host_before.stdout_lines | select('match', 'InvocationID') | first)
  rescue:
    - name: Read why the daemon did not start
      ansible.builtin.command: journalctl --unit=seamless.service --lines=20 --output=cat
      register: seamless_host_log
      changed_when: false

    - name: Fail for want of a daemon
      ansible.builtin.fail:
        msg: "The daemon did not start: {{ ansible_failed_result.stderr | default('') }} Its log ends: {{ seamless_host_log.stdout }}"
