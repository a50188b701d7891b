---
# Takes seamless_unit.
- name: Stop {{ seamless_unit }}
  ansible.builtin.systemd_service:
    name: "{{ seamless_unit }}"
    state: stopped
    enabled: false

- name: Remove the file of {{ seamless_unit }}
  ansible.builtin.file:
    path: /etc/systemd/system/{{ seamless_unit }}
    state: absent

- name: Have systemd forget {{ seamless_unit }}
  ansible.builtin.shell: systemctl reset-failed {{ seamless_unit }} 2>/dev/null; systemctl daemon-reload  # noqa: command-instead-of-module
  changed_when: true
