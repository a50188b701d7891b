---
- name: Prepare for a Docker that is new to this machine
  when: "'dockerd' not in seamless_found.programs and not seamless_found.docker_configured"
  block:
    - name: Note whose Docker it is
      ansible.builtin.include_tasks: own.yml
      vars:
        seamless_owned: docker

    - name: Make Docker's folder
      ansible.builtin.file:
        path: /etc/docker
        state: directory
        mode: "0755"

    # Before the package, which starts dockerd: its defaults set the FORWARD policy to DROP, and cut off bridged guests.
    - name: Keep Docker away from the firewall
      ansible.builtin.copy:
        content: |
          {"bridge": "none", "iptables": false, "ip6tables": false, "ip-forward": false, "ip-masq": false}
        dest: /etc/docker/daemon.json
        mode: "0644"

- name: Install Docker
  ansible.builtin.include_tasks: packages.yml
  vars:
    seamless_packages: >-
      {{ ([] if 'dockerd' in seamless_found.programs else
          seamless_package_sets.docker + (['apparmor'] if seamless_found.apparmor else []))
         + (['docker-cli'] if 'docker' not in seamless_found.programs and seamless_found.system is match('debian 13') else []) }}

- name: Start the roles' own Docker
  ansible.builtin.systemd_service:
    name: docker.service
    state: started
  when: "'docker' in seamless_found.owned and 'dockerd' in seamless_found.programs"

# An operator's Docker is not started: that could change the firewall.
- name: See that Docker runs
  ansible.builtin.command: systemctl is-active docker.service  # noqa: command-instead-of-module
  register: seamless_docker_state
  changed_when: false
  failed_when: false
  check_mode: false
  when: "'dockerd' in seamless_found.programs and 'docker' not in seamless_found.owned and 'docker_host' not in seamless_daemon"

- name: Refuse a Docker that is stopped
  ansible.builtin.fail:
    msg: >-
      Docker is installed here and does not run. Start it yourself, after making sure that it will not set the firewall's
      FORWARD policy to DROP under bridged guests; docs/reference/installing.md has a daemon.json for that.
  when: seamless_docker_state.rc | default(0) != 0
