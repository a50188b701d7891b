---
# As it stops, the hosts that still have sinks here take their copies home.
- name: Remove the sink server's unit
  ansible.builtin.include_role: {name: seamless, tasks_from: remove_unit}
  vars:
    seamless_unit: seamless-sink.service
  when: "'seamless-sink.service' in seamless_found.units"
