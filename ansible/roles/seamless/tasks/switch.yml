---
# Takes seamless_target.
- name: Switch the package
  ansible.builtin.include_tasks: switch_package.yml

# A wheel's program names its own release's Python in its first line, so a process stays with the release it began in.
- name: Point the links at {{ seamless_target }}
  ansible.builtin.file:
    path: "{{ item.path }}"
    src: "{{ item.src }}"
    state: link
    force: true
    follow: false
  loop:
    - {path: "{{ seamless_root }}/current", src: "releases/{{ seamless_target }}"}
    - {path: /usr/local/bin/seamless, src: "{{ seamless_program }}"}

- name: Start the services
  ansible.builtin.include_role:
    name: "{{ seamless_part }}"
    tasks_from: start
  loop: "{{ seamless_parts }}"
  loop_control: {loop_var: seamless_part}

- name: Pass the gate
  ansible.builtin.include_role:
    name: "{{ seamless_part }}"
    tasks_from: gate
  loop: "{{ seamless_parts }}"
  loop_control: {loop_var: seamless_part}
  when: not ansible_check_mode
