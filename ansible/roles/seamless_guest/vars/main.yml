---
seamless_guest_python: "{{ hostvars[seamless_guest_host].seamless_root | default('/opt/seamless') }}/current/bin/python"
seamless_guest_enrol: "{{ lookup('ansible.builtin.file', 'enrol.py') }}"
seamless_guest_kit: "{{ seamless_guest_described.stdout | from_json }}"
