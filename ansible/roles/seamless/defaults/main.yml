---
# docs/fleet/ansible.md describes these.
seamless_package: ""
seamless_wheel: ""
seamless_wheelhouse: ""
seamless_sink_archive: ""
seamless_root: /opt/seamless
seamless_release: "{{ seamless_version }}-{{ seamless_release_file.stat.checksum[:10] }}"
seamless_strict: false

seamless_daemon: {}
seamless_defaults: {}
seamless_vms: []
seamless_fleet: {}
seamless_sink_server: {}

seamless_swap_mib: 8192
seamless_swap_file: /var/seamless.swap
seamless_swap_encrypted: false

seamless_secrets: "{{ inventory_dir }}/.seamless"
seamless_ca_certificate: ""
seamless_ca_key: ""
seamless_etcd_port: 2379
seamless_etcd_peer_port: 2380
