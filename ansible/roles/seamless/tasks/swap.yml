---
- name: Remove the swap file of other settings
  ansible.builtin.include_tasks: remove_swap.yml
  when:
    - seamless_found.swap != {}
    - "seamless_found.swap != {'file': seamless_swap_file, 'mib': seamless_swap_mib | int, 'encrypted': seamless_swap_encrypted | bool}"

- name: Provide swap
  when: seamless_swap_mib | int > 0
  block:
    - name: Install the packages for swap
      ansible.builtin.include_tasks: packages.yml
      vars:
        seamless_packages: "{{ seamless_package_sets.swap + (seamless_package_sets.encrypted_swap if seamless_swap_encrypted | bool else []) }}"

    - name: Look for the swap file
      ansible.builtin.stat:
        path: "{{ seamless_swap_file }}"
        get_checksum: false
      register: seamless_swap_there

    - name: Refuse to overwrite the operator's file
      ansible.builtin.fail:
        msg: >-
          {{ seamless_swap_file }} exists, and the roles did not make it. Set seamless_swap_file to another path, or
          seamless_swap_mib to 0 to use the swap that the host has.
      when: seamless_swap_there.stat.exists and seamless_found.swap.file | default('') != seamless_swap_file

    - name: Write the swap's unit
      ansible.builtin.template:
        src: seamless-swap.service.j2
        dest: /etc/systemd/system/seamless-swap.service
        mode: "0644"
      register: seamless_swap_unit

    # Btrfs swaps only to a file without copy-on-write, and other file systems do not know that flag.
    - name: Make the swap file
      ansible.builtin.shell:
        cmd: |
          set -eu
          file={{ seamless_swap_file | quote }}
          free=$(($(stat -f -c '%a * %S' "$(dirname "$file")") >> 20))
          if [ "$free" -lt {{ seamless_swap_mib | int + 1024 }} ]; then
              echo "$file would leave under 1 GiB of the $free MiB that are free; lower seamless_swap_mib" >&2
              exit 1
          fi
          trap 'rm -f "$file.new"' EXIT
          install -m 600 /dev/null "$file.new"
          chattr +C "$file.new" 2>/dev/null || true
          fallocate -l {{ seamless_swap_mib | int }}MiB "$file.new"
          mv "$file.new" "$file"
        creates: "{{ seamless_swap_file }}"

    - name: Switch the swap on
      when: not (ansible_check_mode and seamless_swap_unit is changed)
      block:
        - name: Start the swap's unit
          ansible.builtin.systemd_service:
            name: seamless-swap.service
            state: started
            enabled: true
            daemon_reload: "{{ seamless_swap_unit is changed }}"
      rescue:
        - name: Read why the swap did not start
          ansible.builtin.command: journalctl --unit=seamless-swap.service --lines=12 --output=cat
          register: seamless_swap_log
          changed_when: false

        - name: Stop for want of swap
          ansible.builtin.fail:
            msg: "{{ seamless_swap_file }} could not be switched on: {{ seamless_swap_log.stdout }}"
