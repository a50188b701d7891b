---
- name: Write the host keys of sink servers and peers
  ansible.builtin.blockinfile:
    path: "{{ seamless_known_hosts }}"
    block: "{{ lookup('ansible.builtin.template', 'known_hosts.j2') | default('', true) }}"
    marker: "# {mark} SEaMLESS"
    create: true
    mode: "0644"
  when: seamless_has_peers and 'kvm_hosts' in group_names

- name: Authorise the daemons' keys
  ansible.builtin.blockinfile:
    path: /root/.ssh/authorized_keys
    block: "{{ seamless_authorised }}"
    marker: "# {mark} SEaMLESS"
    state: "{{ 'present' if seamless_authorised else 'absent' }}"
    create: "{{ seamless_authorised != '' }}"
    mode: "{{ '0600' if seamless_authorised else omit }}"
  register: seamless_edit
  failed_when: seamless_edit is failed and seamless_edit.rc | default(0) != seamless_no_such_file
  vars:
    seamless_authorised: >-
      {{ lookup('ansible.builtin.template', 'authorized_keys.j2') | default('', true)
         if seamless_is_peer or 'sink_servers' in group_names else '' }}
