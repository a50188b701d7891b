---
# Takes seamless_owned: a service that was not here before, and so is the roles' to remove.
- name: Make the folder for notes of ownership
  ansible.builtin.file:
    path: "{{ seamless_root }}/owned"
    state: directory
    mode: "0755"

- name: Note that the roles install {{ seamless_owned }}
  ansible.builtin.copy:
    content: ""
    dest: "{{ seamless_root }}/owned/{{ seamless_owned }}"
    mode: "0644"
