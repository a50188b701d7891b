---
- name: Start the sink server
  when: not ansible_check_mode or 'seamless-sink.service' in seamless_found.units
  block:
    - name: Start the sink server's unit
      ansible.builtin.systemd_service:
        name: seamless-sink.service
        state: "{{ 'restarted' if seamless_restart or seamless_sink_server_unit | default({}) is changed else 'started' }}"
        enabled: true
        daemon_reload: "{{ seamless_restart or seamless_sink_server_unit | default({}) is changed }}"
  rescue:
    - name: Read why the sink server did not start
      ansible.builtin.command: journalctl --unit=seamless-sink.service --lines=20 --output=cat
      register: seamless_sink_server_log
      changed_when: false

    - name: Fail for want of a sink server
      ansible.builtin.fail:
        msg: "The sink server did not start. Its log ends: {{ seamless_sink_server_log.stdout }}"
