---
# The controller keeps the public keys, so that a run with --limit still knows those of the other machines.
- name: Make the daemon's SSH identity
  when: "'kvm_hosts' in group_names"
  block:
    - name: Make the configuration's folder
      ansible.builtin.file:
        path: /etc/seamless
        state: directory
        mode: "0755"

    - name: Make the daemon's key
      ansible.builtin.command:
        argv: [ssh-keygen, -q, -t, ed25519, -N, "", -C, "seamless@{{ inventory_hostname }}", -f, "{{ seamless_ssh_key }}"]
        creates: "{{ seamless_ssh_key }}"
      register: seamless_new_key

    - name: Read its public half
      ansible.builtin.command:
        argv: [ssh-keygen, -y, -P, "", -f, "{{ seamless_ssh_key }}"]
      register: seamless_public_key
      changed_when: false
      check_mode: false
      when: not (ansible_check_mode and seamless_new_key is changed)

- name: Keep the public keys on the controller
  delegate_to: localhost
  become: false
  block:
    - name: Make the folder for public keys
      ansible.builtin.file:
        path: "{{ seamless_secrets }}/hosts"
        state: directory
        mode: "0700"
      throttle: 1

    - name: Keep the machine's public keys
      ansible.builtin.copy:
        content: "{{ {'host': seamless_found.host_keys, 'daemon': seamless_public_key.stdout | default('')} | to_json }}\n"
        dest: "{{ seamless_secrets }}/hosts/{{ inventory_hostname }}.json"
        mode: "0600"
