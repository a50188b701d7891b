---
- name: Look at the machine
  ansible.builtin.command:
    argv: [/usr/bin/python3, "-", "{{ seamless_root }}"]
    stdin: "{{ lookup('ansible.builtin.file', 'survey.py') }}"
  register: seamless_survey
  changed_when: false
  check_mode: false

- name: Keep what was found
  ansible.builtin.set_fact:
    seamless_found: "{{ seamless_survey.stdout | from_json }}"
    seamless_restart: false

- name: Refuse a machine that the roles cannot serve
  ansible.builtin.fail:
    msg: "{{ item.because }}"
  when: item.refuse
  loop_control: {label: "{{ item.about }}"}
  loop:
    - about: system
      refuse: "{{ seamless_found.system not in ['debian 12 x86_64', 'debian 13 x86_64'] or not seamless_found.systemd }}"
      because: The roles need Debian 12 or 13 on x86-64, booted with systemd. This is {{ seamless_found.system }}.
    - about: folder
      refuse: "{{ seamless_root is not match('(/[\\w.-]+)+/seamless[\\w.-]*$') }}"
      because: >-
        Uninstalling deletes seamless_root, so it must be a plain absolute path whose last part starts with "seamless",
        and not "{{ seamless_root }}".
    - about: earlier installation
      refuse: "{{ seamless_found.manual_installation }}"
      because: "{{ seamless_root }} holds an installation that was made by hand. Remove it, or set seamless_root to another folder."
    - about: configuration
      refuse: "{{ seamless_found.foreign_config }}"
      because: "{{ seamless_config }} was written by hand. Carry its settings over to the inventory, and move it away."
