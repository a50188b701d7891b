---
- name: Find the release
  ansible.builtin.import_tasks: find_release.yml

- name: Refuse input that cannot work
  ansible.builtin.fail:
    msg: "{{ item.because }}"
  when: item.refuse
  loop_control: {label: "{{ item.about }}"}
  loop:
    - about: wheelhouse
      refuse: "{{ seamless_wheelhouse != '' and not (seamless_wheelhouse is abs and seamless_wheelhouse is directory) }}"
      because: seamless_wheelhouse must be the absolute path of a folder on the controller, and "{{ seamless_wheelhouse }}" is not.
    - about: sink archive
      refuse: "{{ seamless_sink_archive != '' and not (seamless_sink_archive is abs and seamless_sink_archive is file) }}"
      because: seamless_sink_archive must be the absolute path of a file on the controller, and "{{ seamless_sink_archive }}" is not.
    - about: swap size
      refuse: "{{ seamless_swap_mib | string is not match('[0-9]+$') }}"
      because: seamless_swap_mib must be a whole number of MiB, or 0 for no swap file, and not "{{ seamless_swap_mib }}".
    - about: swap file
      refuse: "{{ seamless_swap_file is not match('(/[\\w.-]+)+$') }}"
      because: seamless_swap_file must be an absolute path of letters, digits, dots and dashes, and not "{{ seamless_swap_file }}".
    - about: Docker's settings
      refuse: "{{ 'dockerd' not in seamless_found.programs and seamless_found.docker_configured and not seamless_found.docker_harmless }}"
      because: >-
        Docker has to be installed, and with the present /etc/docker/daemon.json it could cut bridged guests off the network.
        Make that file a JSON object with "iptables": false, as in docs/reference/installing.md, or install Docker yourself.
