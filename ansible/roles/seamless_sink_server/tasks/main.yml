---
- name: Write the sink server's unit
  ansible.builtin.template:
    src: seamless-sink.service.j2
    dest: /etc/systemd/system/seamless-sink.service
    mode: "0644"
  register: seamless_sink_server_unit
