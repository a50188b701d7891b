---
# Takes seamless_packages. Only the missing ones are named to APT, so that none of the operator's is upgraded for its own sake.
- name: Install packages
  vars:
    seamless_missing: "{{ (seamless_package_sets.ansible + seamless_packages) | difference(seamless_found.packages) | sort }}"
  when: seamless_missing | length > 0
  block:
    - name: Name the missing packages
      ansible.builtin.debug:
        msg: "To install: {{ seamless_missing | join(' ') }}"
      changed_when: ansible_check_mode

    # The apt module would install python3-apt unasked, and gives up if a single source cannot be read.
    - name: Install the missing packages
      when: not ansible_check_mode
      block:
        - name: Refresh APT's lists
          ansible.builtin.command: apt-get -qq update  # noqa: command-instead-of-module
          changed_when: false
          failed_when: false

        - name: Ask what APT would do
          ansible.builtin.command:
            argv: "{{ ['apt-get', '--simulate', '--no-install-recommends', 'install'] + seamless_missing }}"
          environment: {LC_ALL: C}
          register: seamless_apt_plan
          changed_when: false

        - name: Refuse to disturb the operator's services
          ansible.builtin.assert:
            that: seamless_disturbed | length == 0
            fail_msg: >-
              Installing {{ seamless_missing | join(', ') }} would remove a package, or upgrade and restart a service under
              running guests: {{ seamless_disturbed | join('; ') }}. Do that yourself first, at a time that suits.
            quiet: true
          vars:
            seamless_disturbed: >-
              {{ seamless_apt_plan.stdout_lines
                 | select('match', 'Remv |Inst (libvirt|qemu|docker|containerd|openvswitch|etcd)\S* \[') | list }}

        - name: Install what the apt module needs
          ansible.builtin.command: apt-get -qq -o DPkg::Lock::Timeout=300 --no-install-recommends install python3-apt  # noqa: command-instead-of-module
          environment: {DEBIAN_FRONTEND: noninteractive}
          changed_when: true
          when: "'python3-apt' in seamless_missing"

        - name: Run APT
          ansible.builtin.apt:
            name: "{{ seamless_missing }}"
            install_recommends: false
            lock_timeout: 300
            policy_rc_d: "{{ 101 if seamless_packages_stay_stopped | default(false) else omit }}"

    - name: Remember the packages
      ansible.builtin.set_fact:
        seamless_found: "{{ seamless_found | combine({'packages': seamless_found.packages + seamless_missing}) }}"
