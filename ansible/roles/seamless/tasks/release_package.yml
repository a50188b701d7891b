---
# APT installs it at the switch. Unpacked here, it can first judge the configuration, and give Docker its image.
- name: Make the release's folder
  ansible.builtin.file:
    path: "{{ seamless_release_folder }}"
    state: directory
    mode: "0755"

- name: Send the package
  ansible.builtin.copy:
    src: "{{ seamless_package }}"
    dest: "{{ seamless_release_folder }}/seamless.deb"
    mode: "0644"

- name: Unpack the package
  ansible.builtin.shell:
    cmd: >-
      set -o pipefail && dpkg-deb --fsys-tarfile seamless.deb | tar -x --strip-components=4 ./usr/lib/seamless
      && ln -sf /usr/bin/python3 bin/python && ln -sf /usr/bin/seamless bin/ && sync -f . && touch complete
    chdir: "{{ seamless_release_folder }}"
    executable: /bin/bash
  changed_when: true
