---
# Takes seamless_target.
- name: Look for the release's package
  ansible.builtin.stat:
    path: "{{ seamless_root }}/releases/{{ seamless_target }}/seamless.deb"
    get_checksum: false
  register: seamless_target_package

- name: Install the release's package
  when: seamless_target_package.stat.exists
  block:
    - name: Note whose package it is
      ansible.builtin.include_tasks: own.yml
      vars:
        seamless_owned: package

    # The services are restarted afterwards, with the gate.
    - name: Run APT on the package
      ansible.builtin.apt:
        deb: "{{ seamless_target_package.stat.path }}"
        allow_downgrade: true
        install_recommends: false
        lock_timeout: 300
        policy_rc_d: 101

    - name: Run no daemon on a machine without VMs
      ansible.builtin.systemd_service:
        name: "{{ item }}"
        enabled: false
      loop: [seamless.service, seamless-wake.service]
      when: "'kvm_hosts' not in group_names"
