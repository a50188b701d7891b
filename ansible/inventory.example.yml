---
# Only kvm_hosts is needed. A machine may be in several of the first three groups.
all:
  vars:
    ansible_user: root
    seamless_package: /srv/seamless/seamless_0.1.0+20261228120000_amd64.deb
kvm_hosts:
  hosts:
    kvm1: {ansible_host: 192.0.2.11}
    kvm2: {ansible_host: 192.0.2.12}
  vars:
    seamless_swap_mib: 32768
    seamless_swap_encrypted: true
    seamless_defaults:
      ignore_sources: [192.0.2.7]
    seamless_vms:
      - match: dev-*
        owners: ["@developers"]
        idle_after: 15 min
sink_servers:
  hosts:
    sink1: {ansible_host: 192.0.2.21}
etcd:
  hosts:
    kvm1:
    kvm2:
    sink1:
guests:
  hosts:
    web1: {ansible_host: 192.0.2.101, seamless_guest_host: kvm1}
