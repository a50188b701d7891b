---
- name: List the sinks and their images
  ansible.builtin.command:
    argv: "{{ ['docker'] + item }}"
  loop:
    - [ps, --all, --quiet, --filter=label=org.seamless.daemon]
    - [images, --quiet, --filter=label=org.seamless.archive, --filter=dangling=true]
    - [images, --quiet, "{{ seamless_sink_image }}"]
  register: seamless_listed
  changed_when: false
  check_mode: false

- name: Remove the sinks and their images
  ansible.builtin.command:
    argv: "{{ ['docker'] + item.verb + item.names }}"
  loop:
    - {verb: [rm, --force], names: "{{ seamless_listed.results[0].stdout_lines }}"}
    - {verb: [rmi], names: "{{ seamless_listed.results[1].stdout_lines }}"}
    - {verb: [rmi], names: "{{ [seamless_sink_image] if seamless_listed.results[2].stdout else [] }}"}
  when: item.names | length > 0
  register: seamless_removed
  until: seamless_removed is succeeded  # The sinks' container may be removing itself.
  retries: 5
  delay: 2
  changed_when: true

- name: Remove the roles' own Docker
  when: "'docker' in seamless_found.owned and 'docker_host' not in seamless_daemon"
  block:
    - name: See whether anybody else has come to use it
      ansible.builtin.shell: docker ps --all --quiet && docker images --quiet && docker volume ls --quiet
      register: seamless_docker_holds
      changed_when: false

    # Its daemon.json stays with it, or its next start would set the FORWARD policy to DROP.
    - name: Say why Docker stays
      ansible.builtin.debug:
        msg: Docker holds containers, images or volumes of others, so it stays, with /etc/docker/daemon.json.
      when: not ansible_check_mode and seamless_docker_holds.stdout != ''

    - name: Remove Docker
      when: not ansible_check_mode and seamless_docker_holds.stdout == ''
      block:
        - name: Stop Docker
          ansible.builtin.systemd_service:
            name: "{{ item }}"
            state: stopped
          loop: [docker.socket, docker.service]

        - name: Purge Docker
          ansible.builtin.apt:
            name: "{{ seamless_package_sets.docker }}"
            state: absent
            purge: true
            lock_timeout: 300

        - name: Remove Docker's files
          ansible.builtin.file:
            path: "{{ item }}"
            state: absent
          loop: [/etc/docker, /var/lib/docker]
