---
- name: Look at the guest and its host
  ansible.builtin.import_tasks: survey.yml

- name: Wait for the host's installation
  ansible.builtin.debug:
    msg: "{{ seamless_guest_host }} has no release yet, and the agent comes from there. Run hosts.yml first."
  changed_when: true
  failed_when: not ansible_check_mode
  when: not seamless_guest_release.stat.exists

- name: Install the agent
  when: seamless_guest_release.stat.exists
  vars:
    seamless_guest_facts: "{{ seamless_guest_probe.stdout.split() }}"
    seamless_guest_steps:
      channel: "{{ seamless_guest_kit.channel is not all }}"
      agent: "{{ (seamless_guest_kit.checksums + ['agent-runs']) is not subset(seamless_guest_facts) }}"
  block:
    - name: Refuse a guest that cannot run the agent
      ansible.builtin.assert:
        that: "['has-python', 'has-systemd'] is subset(seamless_guest_facts)"
        fail_msg: The agent needs /usr/bin/python3 of version 3.9 or later, and a guest that was booted with systemd.
        quiet: true

    - name: Name what is missing
      ansible.builtin.debug:
        msg: "To install: {{ seamless_guest_steps | dict2items | selectattr('value') | map(attribute='key') | join(', ') }}"
      changed_when: ansible_check_mode
      when: seamless_guest_steps.values() | list is any

    - name: Add the channel
      ansible.builtin.command:
        argv: ["{{ seamless_guest_python }}", -I, "-", add, "{{ seamless_guest_name }}"]
        stdin: "{{ seamless_guest_enrol }}"
      delegate_to: "{{ seamless_guest_host }}"
      register: seamless_guest_channel
      changed_when: (seamless_guest_channel.stdout | from_json).changed
      when: seamless_guest_steps.channel and not ansible_check_mode

    - name: Say that the VM needs a restart
      ansible.builtin.debug:
        msg: >-
          {{ seamless_guest_name }} gets the channel only after `virsh shutdown` and `virsh start`:
          {{ (seamless_guest_channel.stdout | from_json).obstacle }}
      when: seamless_guest_channel is not skipped and (seamless_guest_channel.stdout | from_json).obstacle != ''

    - name: Install and start the agent
      ansible.builtin.command:
        argv: [sh, -c, 'base64 -d | sh -c "$0"', "{{ seamless_guest_kit.install }}"]
        expand_argument_vars: false
        stdin: "{{ seamless_guest_kit.agent }}"
      changed_when: true
      when: seamless_guest_steps.agent
