---
- name: Remove etcd's unit
  ansible.builtin.include_role: {name: seamless, tasks_from: remove_unit}
  vars:
    seamless_unit: seamless-etcd.service
  when: "'seamless-etcd.service' in seamless_found.units"

- name: Remove the directory's data and keys
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: [/var/lib/seamless-etcd, /etc/seamless-etcd]

- name: Remove the roles' own etcd
  when: "'etcd' in seamless_found.owned"
  block:
    # The package's purge deletes this whole folder.
    - name: See whether anybody else has come to use it
      ansible.builtin.find:
        paths: /var/lib/etcd
        file_type: any
        hidden: true
      register: seamless_etcd_other_data

    - name: Purge etcd
      ansible.builtin.apt:
        name: etcd-server
        state: absent
        purge: true
        lock_timeout: 300
      when: seamless_etcd_other_data.matched == 0
