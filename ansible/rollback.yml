---
- name: Take a release back, a batch at a time
  hosts: sink_servers:kvm_hosts
  become: true
  gather_facts: false
  serial: "{{ seamless_batch | default(1) }}"
  max_fail_percentage: 0
  roles:
    - seamless
  tasks:
    - name: Go back to the release before
      ansible.builtin.import_role: {name: seamless, tasks_from: rollback}
