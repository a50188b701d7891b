---
- name: Write the configuration, if the release accepts it
  ansible.builtin.template:
    src: seamless.toml.j2
    dest: "{{ seamless_config }}"
    mode: "0644"
    validate: "{{ seamless_release_folder }}/bin/python -Im seamless config check %s"
  register: seamless_configured

- name: Go over to the release
  ansible.builtin.include_tasks: switch_or_return.yml
  vars:
    seamless_wanted: "{{ seamless_release }}"

- name: Remove the releases that nothing needs
  ansible.builtin.command:
    argv: [/usr/bin/python3, "-", "{{ seamless_root }}", prune]
    stdin: "{{ lookup('ansible.builtin.file', 'releases.py') }}"
  register: seamless_pruned
  changed_when: seamless_pruned.stdout != ''
