---
# Each play needs what the later ones remove, so a failure ends the run.
- name: Remove the agents
  hosts: guests
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Remove the agent
      ansible.builtin.import_role: {name: seamless_guest, tasks_from: uninstall}

- name: Wake every VM, and remove the daemons
  hosts: kvm_hosts
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles:
    - seamless
  tasks:
    - name: Remove the daemon
      ansible.builtin.import_role: {name: seamless_host, tasks_from: uninstall}

- name: Remove the rest
  hosts: sink_servers:kvm_hosts:etcd
  become: true
  gather_facts: false
  roles:
    - seamless
  tasks:
    - name: Remove the sink server
      ansible.builtin.import_role: {name: seamless_sink_server, tasks_from: uninstall}
      when: "'sink_servers' in group_names"
    - name: Remove etcd
      ansible.builtin.import_role: {name: seamless_etcd, tasks_from: uninstall}
      when: "'etcd' in group_names"
    - name: Remove the releases and what they needed
      ansible.builtin.import_role: {name: seamless, tasks_from: uninstall}
