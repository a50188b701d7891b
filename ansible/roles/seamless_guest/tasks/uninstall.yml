---
- name: Look at the guest and its host
  ansible.builtin.import_tasks: survey.yml

- name: Say that the guest is passed over
  ansible.builtin.debug:
    msg: "{{ seamless_guest_host }} has no release any more, so this guest stays as it is."
  when: not seamless_guest_release.stat.exists

- name: Remove the agent
  when: seamless_guest_release.stat.exists
  block:
    - name: Remove the agent and its service
      ansible.builtin.command:
        argv: [sh, -c, "{{ seamless_guest_kit.uninstall }}"]
        expand_argument_vars: false
      changed_when: true
      when: "'seamless-agent' in seamless_guest_probe.stdout"

    - name: Remove the channel
      ansible.builtin.command:
        argv: ["{{ seamless_guest_python }}", -I, "-", remove, "{{ seamless_guest_name }}"]
        stdin: "{{ seamless_guest_enrol }}"
      delegate_to: "{{ seamless_guest_host }}"
      register: seamless_guest_channel
      changed_when: (seamless_guest_channel.stdout | from_json).changed
      when: seamless_guest_kit.channel is any
