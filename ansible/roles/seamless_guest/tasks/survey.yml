---
- name: Refuse a guest without a host
  ansible.builtin.assert:
    that: seamless_guest_host in groups.kvm_hosts | default([])
    fail_msg: seamless_guest_host must name the member of kvm_hosts that runs this VM, and "{{ seamless_guest_host }}" is none.
    quiet: true

- name: Look for the host's release
  ansible.builtin.stat:
    path: "{{ seamless_guest_python }}"
    get_checksum: false
  delegate_to: "{{ seamless_guest_host }}"
  register: seamless_guest_release

- name: Look at the guest
  when: seamless_guest_release.stat.exists
  block:
    - name: Get the agent from the host's release
      ansible.builtin.command:
        argv: ["{{ seamless_guest_python }}", -I, "-", describe, "{{ seamless_guest_name }}"]
        stdin: "{{ seamless_guest_enrol }}"
      delegate_to: "{{ seamless_guest_host }}"
      register: seamless_guest_described
      changed_when: false
      check_mode: false

    # Logging in wakes a parked guest.
    - name: Probe the guest
      ansible.builtin.shell: |
        ({{ seamless_guest_kit.probe }})
        sha256sum /usr/local/sbin/seamless-agent /etc/systemd/system/seamless-agent.service 2>/dev/null
        systemctl is-active --quiet seamless-agent && systemctl is-enabled --quiet seamless-agent && echo agent-runs
        exit 0
      register: seamless_guest_probe
      changed_when: false
      check_mode: false

    - name: Refuse another machine than the VM
      ansible.builtin.assert:
        that: seamless_guest_probe.stdout.lower().split() | intersect(seamless_guest_kit.identities) | length > 0
        fail_msg: This machine is not {{ seamless_guest_name }} on {{ seamless_guest_host }}. It has neither its UUID nor its MAC address.
        quiet: true
