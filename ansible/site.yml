---
- name: Set up the fleet directory
  ansible.builtin.import_playbook: etcd.yml
- name: Set up KVM hosts and sink servers
  ansible.builtin.import_playbook: hosts.yml
- name: Set up guests
  ansible.builtin.import_playbook: guests.yml
