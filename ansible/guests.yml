---
- name: Install or upgrade the agent
  hosts: guests
  become: true
  gather_facts: false
  serial: "{{ seamless_guest_batch | default(10) }}"
  max_fail_percentage: 0
  roles:
    - seamless_guest
