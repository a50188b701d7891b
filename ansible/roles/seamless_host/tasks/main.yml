---
- name: Install libvirt, unless the host has one
  ansible.builtin.include_role: {name: seamless, tasks_from: packages}
  vars:
    seamless_packages: >-
      {{ seamless_package_sets.host
         + ([] if seamless_found.programs | intersect(['libvirtd', 'virtqemud']) else seamless_package_sets.libvirt)
         + (seamless_package_sets.fleet if seamless_is_peer else []) }}

- name: Provide swap
  ansible.builtin.include_role: {name: seamless, tasks_from: swap}

- name: Provide the certificate for etcd
  ansible.builtin.include_role: {name: seamless, tasks_from: certificate}
  vars:
    seamless_tls: {kind: fleet, folder: /etc/seamless/fleet, group: root, subject: "host {{ inventory_hostname[:58] }}", usage: clientAuth}
  when: seamless_is_peer and 'certificate' not in seamless_fleet
