---
- name: Refuse while a service would be left without its release
  ansible.builtin.fail:
    msg: This machine has {{ item.unit }}. List it under {{ item.group }} in the inventory, so that the service is removed first.
  loop:
    - {unit: seamless.service, group: kvm_hosts}
    - {unit: seamless-sink.service, group: sink_servers}
    - {unit: seamless-etcd.service, group: etcd}
  when: item.unit in seamless_found.units and item.group not in group_names

- name: Remove the package
  ansible.builtin.apt:
    name: seamless
    state: absent
    purge: true
    lock_timeout: 300
  when: "'package' in seamless_found.owned"

- name: End the tracers, which outlive their services
  ansible.builtin.command:
    argv: [/usr/bin/python3, "-", "{{ seamless_root }}", end]
    stdin: "{{ lookup('ansible.builtin.file', 'releases.py') }}"
  register: seamless_ended
  changed_when: seamless_ended.stdout != ''

- name: Remove the sinks
  when: seamless_found.managed and seamless_parts | length > 0 and 'docker' in seamless_found.programs and 'dockerd' in seamless_found.programs
  environment: "{{ seamless_docker_environment }}"
  block:
    - name: Remove what Docker holds
      ansible.builtin.import_tasks: remove_docker.yml

- name: Remove the swap
  ansible.builtin.include_tasks: remove_swap.yml
  when: seamless_found.swap != {}

- name: Take the roles' lines out of SSH's files
  ansible.builtin.blockinfile:
    path: "{{ item }}"
    marker: "# {mark} SEaMLESS"
    state: absent
  loop: [/root/.ssh/authorized_keys, "{{ seamless_known_hosts }}"]
  register: seamless_edit
  failed_when: seamless_edit is failed and seamless_edit.rc | default(0) != seamless_no_such_file

# Folders that the inventory names may hold the operator's own files, so only those named for SEaMLESS go.
- name: Remove the files
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: >-
    {{ ([seamless_daemon.state_dir | default(''), seamless_daemon.run_dir | default(''),
         seamless_sink_server.state_dir | default(''), seamless_sink_server.run_dir | default('')]
        | select('search', '/seamless[^/]*/?$') | list
        + ['/var/lib/seamless', '/run/seamless', '/var/lib/seamless-sink', '/run/seamless-sink', '/etc/seamless']
        + (['/etc/docker/daemon.json'] if 'docker' in seamless_found.owned and 'dockerd' not in seamless_found.programs else [])
        + (['/usr/local/bin/seamless'] if seamless_found.command_is_ours else []) + [seamless_root]) }}

- name: Forget the machine's keys and certificates on the controller
  ansible.builtin.file:
    path: "{{ seamless_secrets }}/hosts/{{ inventory_hostname }}.{{ item }}"
    state: absent
  loop: [json, fleet.crt, fleet.crt.for, etcd.crt, etcd.crt.for]
  delegate_to: localhost
  become: false
