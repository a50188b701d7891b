---
# Takes seamless_wanted, whose configuration is in place, and seamless_configured, the result of writing that.
- name: Decide whether the services restart
  ansible.builtin.set_fact:
    seamless_restart: >-
      {{ seamless_restart or seamless_configured is changed or seamless_wanted != seamless_found.current
         or not seamless_found.settled }}

- name: Try the release
  block:
    - name: Switch to the release
      ansible.builtin.include_tasks: switch.yml
      vars:
        seamless_target: "{{ seamless_wanted }}"
  rescue:
    - name: Keep the reason
      ansible.builtin.set_fact:
        seamless_reason: >-
          {{ [ansible_failed_result.msg | default(''), ansible_failed_result.stdout | default(''),
              ansible_failed_result.stderr | default('')] | select | join(' ') }}

    - name: Return to what last passed the gate
      when: seamless_restart and seamless_found.passed != '' and not ansible_check_mode
      block:
        - name: Restore its configuration
          ansible.builtin.copy:
            src: "{{ seamless_root }}/passed/seamless.toml"
            remote_src: true
            dest: "{{ seamless_config }}"
            mode: "0644"

        - name: Switch back
          ansible.builtin.include_tasks: switch.yml
          vars:
            seamless_target: "{{ seamless_found.passed }}"

        - name: Stop the rollout, with the machine rolled back
          ansible.builtin.fail:
            msg: "{{ seamless_wanted }} failed here, and the machine is back on {{ seamless_found.passed }}. {{ seamless_reason }}"

    - name: Stop the rollout
      ansible.builtin.fail:
        msg: "{{ seamless_wanted }} failed here, and there is no change to take back. {{ seamless_reason }}"

- name: Keep the configuration that passed
  ansible.builtin.copy:
    src: "{{ seamless_config }}"
    remote_src: true
    dest: "{{ seamless_root }}/releases/{{ seamless_wanted }}/seamless.toml"
    mode: "0644"
  when: not ansible_check_mode

- name: Record that the release passed
  ansible.builtin.file:
    path: "{{ seamless_root }}/{{ item.link }}"
    src: releases/{{ item.release }}
    state: link
    force: true
    follow: false
  loop:
    - {link: previous, release: "{{ seamless_found.passed }}"}
    - {link: passed, release: "{{ seamless_wanted }}"}
  when: item.release != '' and seamless_wanted != seamless_found.passed
