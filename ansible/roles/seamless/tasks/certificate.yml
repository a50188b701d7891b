---
# Takes seamless_tls: kind, folder, group, subject and usage. The private key never leaves the machine.
- name: Make the folder {{ seamless_tls.folder }}
  ansible.builtin.file:
    path: "{{ seamless_tls.folder }}"
    state: directory
    group: "{{ seamless_tls.group }}"
    mode: "0750"

- name: Make the private key
  ansible.builtin.shell:
    cmd: >-
      cd {{ seamless_tls.folder | quote }} && openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out new.key &&
      chgrp {{ seamless_tls.group | quote }} new.key && chmod 640 new.key && mv new.key own.key
    creates: "{{ seamless_tls.folder }}/own.key"
  register: seamless_tls_key

- name: Have the key signed
  when: not (ansible_check_mode and seamless_tls_key is changed)
  vars:
    seamless_ca: "{{ seamless_ca_certificate or seamless_secrets ~ '/ca.crt' }}"
  block:
    - name: Ask for a certificate
      ansible.builtin.command:
        argv: [openssl, req, -new, -key, "{{ seamless_tls.folder }}/own.key", -subj, "/CN={{ seamless_tls.subject }}"]
      register: seamless_request
      changed_when: false
      check_mode: false

    # Here, because a delegated task sees the controller's ansible_host.
    - name: Work out the certificate's names
      ansible.builtin.set_fact:
        seamless_tls_names: >-
          {{ 'IP' if seamless_own_address is match('[0-9.]+$|.*:') else 'DNS' }}:{{ seamless_own_address }},IP:127.0.0.1

    - name: Sign it on the controller
      ansible.builtin.command:
        argv: [sh, "{{ role_path }}/files/sign.sh"]
        stdin: "{{ seamless_request.stdout }}"
      environment:
        CA: "{{ seamless_ca }}"
        CA_KEY: "{{ seamless_ca_key if seamless_ca_certificate else seamless_secrets ~ '/ca.key' }}"
        OWN_CA: "{{ 'no' if seamless_ca_certificate else 'yes' }}"
        CERTIFICATE: "{{ seamless_secrets }}/hosts/{{ inventory_hostname }}.{{ seamless_tls.kind }}.crt"
        NAMES: "{{ seamless_tls_names }}"
        USAGE: "{{ seamless_tls.usage }}"
        DRY: "{{ 'yes' if ansible_check_mode else 'no' }}"
      delegate_to: localhost
      become: false
      throttle: 1  # The first may have to make the CA.
      register: seamless_signed
      changed_when: seamless_signed.stdout == ''
      check_mode: false

    - name: Write the certificates
      ansible.builtin.copy:
        content: "{{ seamless_signed.stdout if item == 'own.crt' else lookup('ansible.builtin.file', seamless_ca) }}\n"
        dest: "{{ seamless_tls.folder }}/{{ item }}"
        mode: "0644"
      loop: [own.crt, ca.crt]
      register: seamless_certificates
      when: seamless_signed.stdout != ''

    - name: Have the service read them
      ansible.builtin.set_fact:
        seamless_restart: "{{ seamless_restart or seamless_certificates is changed }}"
