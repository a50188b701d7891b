---
seamless_package_sets:
  ansible: [python3-apt]
  base: [iproute2, libvirt0, openssh-client, python3-venv]
  # What debian/control asks for. The package's release runs before APT has installed it.
  libraries: [python3-bcrypt, python3-cryptography, python3-libvirt, python3-nacl, python3-netaddr, python3-requests, python3-yaml]
  # libvirt-python comes from the index as source.
  compiler: [gcc, libc6-dev, libvirt-dev, pkg-config, python3-dev]
  docker: [docker.io]
  image_builder: [debian-archive-keyring, mmdebstrap]
  libvirt: [libvirt-daemon-system, qemu-system-x86, qemu-utils]
  host: [libvirt-clients]
  swap: [mount, util-linux]
  encrypted_swap: [cryptsetup-bin, dmsetup]
  etcd: [etcd-client, etcd-server, openssl]
  fleet: [openssl]

seamless_no_such_file: 257  # blockinfile's status, even when it is to remove a block
seamless_config: /etc/seamless/seamless.toml
seamless_program: "{{ seamless_root }}/current/bin/seamless"
seamless_version: "{{ (seamless_package | basename).split('_')[1] if seamless_package else (seamless_wheel | basename).split('-')[1] }}"
seamless_release_folder: "{{ seamless_root }}/releases/{{ seamless_release }}"
seamless_sink_image: "{{ seamless_daemon.sink_image | default('seamless-sink:1') }}"
seamless_docker_environment:
  DOCKER_HOST: "{{ seamless_daemon.docker_host | default('unix:///var/run/docker.sock') }}"
seamless_ssh_key: "{{ seamless_daemon.ssh_key | default('/etc/seamless/id_ed25519') }}"
seamless_known_hosts: "{{ seamless_daemon.known_hosts | default('/etc/seamless/known_hosts') }}"

# The roles whose services run from the current release on this machine.
seamless_parts: >-
  {{ (['seamless_sink_server'] if 'sink_servers' in group_names else [])
     + (['seamless_host'] if 'kvm_hosts' in group_names else []) }}
seamless_has_fleet: "{{ groups.etcd | default([]) | length > 0 or 'etcd' in seamless_fleet }}"
seamless_has_peers: "{{ seamless_has_fleet or groups.sink_servers | default([]) | length > 0 }}"
seamless_is_peer: "{{ seamless_has_fleet and 'kvm_hosts' in group_names }}"
seamless_own_address: "{{ seamless_address | default(ansible_host) | default(inventory_hostname) }}"
