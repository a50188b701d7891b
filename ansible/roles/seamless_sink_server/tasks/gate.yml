---
- name: See that the sink server can take a sink
  ansible.builtin.command:
    argv: ["{{ seamless_program }}", sink-server, --check, --config, "{{ seamless_config }}"]
  register: seamless_sink_server_check
  until: seamless_sink_server_check.rc == 0
  retries: 2
  delay: 2
  changed_when: false
