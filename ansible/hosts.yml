---
# Not in batches: the first batch already has to know the keys of the last.
- name: Check the input, and collect public keys
  hosts: sink_servers:kvm_hosts
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles:
    - seamless
  tasks:
    - name: Check the input
      ansible.builtin.import_role: {name: seamless, tasks_from: check_input}
    - name: Collect public keys
      ansible.builtin.import_role: {name: seamless, tasks_from: collect_keys}
      when: seamless_has_peers

- name: Install or upgrade, a batch at a time
  hosts: sink_servers:kvm_hosts
  become: true
  gather_facts: false
  serial: "{{ seamless_batch | default(1) }}"
  max_fail_percentage: 0
  tasks:
    - name: Put the release and what it needs in place
      ansible.builtin.import_role: {name: seamless, tasks_from: prepare}
    - name: Prepare a KVM host
      ansible.builtin.import_role: {name: seamless_host}
      when: "'kvm_hosts' in group_names"
    - name: Prepare a sink server
      ansible.builtin.import_role: {name: seamless_sink_server}
      when: "'sink_servers' in group_names"
    - name: Go over to the release
      ansible.builtin.import_role: {name: seamless, tasks_from: activate}
