---
- name: Install etcd
  hosts: etcd
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles:
    - seamless
    - seamless_etcd
