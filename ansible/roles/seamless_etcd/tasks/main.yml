---
# A unit, a folder and data of its own, so that an etcd of the operator's on other ports is left alone.
- name: Note whose etcd it is
  ansible.builtin.include_role: {name: seamless, tasks_from: own}
  vars:
    seamless_owned: etcd
  when: "'etcd' not in seamless_found.programs and not seamless_found.etcd_unit"

- name: Install etcd
  ansible.builtin.include_role: {name: seamless, tasks_from: packages}
  vars:
    seamless_packages: "{{ seamless_package_sets.etcd }}"
    seamless_packages_stay_stopped: true

- name: Disable the package's own service, which has no TLS
  ansible.builtin.systemd_service:
    name: etcd.service
    enabled: false
  when: "'etcd' in seamless_found.owned or not (seamless_found.etcd_unit or ansible_check_mode)"

- name: See that the ports are free
  ansible.builtin.wait_for:
    port: "{{ item }}"
    state: stopped
    timeout: 2
    msg: Something listens on port {{ item }} already. Set seamless_etcd_port and seamless_etcd_peer_port to free ports.
  loop: ["{{ seamless_etcd_port }}", "{{ seamless_etcd_peer_port }}"]
  check_mode: false
  when: "'seamless-etcd.service' not in seamless_found.units"

# The gateway for JSON clients logs in to its own server, with the server's certificate.
- name: Provide the member's certificate
  ansible.builtin.include_role: {name: seamless, tasks_from: certificate}
  vars:
    seamless_tls: {kind: etcd, folder: /etc/seamless-etcd, group: etcd, subject: seamless-etcd, usage: "serverAuth,clientAuth"}

- name: Write etcd's unit
  ansible.builtin.template:
    src: seamless-etcd.service.j2
    dest: /etc/systemd/system/seamless-etcd.service
    mode: "0644"
  register: seamless_etcd_unit

- name: Run etcd
  when: not ansible_check_mode or 'seamless-etcd.service' in seamless_found.units
  block:
    # Without waiting, as a member is ready only once most of the others run.
    - name: Start etcd
      ansible.builtin.systemd_service:
        name: seamless-etcd.service
        state: started
        enabled: true
        no_block: true
        daemon_reload: "{{ seamless_etcd_unit is changed }}"
      register: seamless_etcd_started

    - name: Restart the members, one at a time
      ansible.builtin.systemd_service:
        name: seamless-etcd.service
        state: restarted
      throttle: 1
      when: seamless_etcd_started.status.ActiveState == 'active' and (seamless_restart or seamless_etcd_unit is changed)

- name: Wait until etcd is healthy
  ansible.builtin.command:
    argv:
      - etcdctl
      - --endpoints=https://127.0.0.1:{{ seamless_etcd_port }}
      - --cacert=/etc/seamless-etcd/ca.crt
      - --cert=/etc/seamless-etcd/own.crt
      - --key=/etc/seamless-etcd/own.key
      - endpoint
      - health
  register: seamless_etcd_health
  until: seamless_etcd_health.rc == 0
  retries: 12
  delay: 2
  changed_when: false
  when: not ansible_check_mode
