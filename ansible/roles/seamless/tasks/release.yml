---
- name: Name the release
  ansible.builtin.debug:
    msg: "To install: {{ seamless_release_folder }}"
  changed_when: ansible_check_mode

- name: Put the package beside the other releases
  ansible.builtin.include_tasks: release_package.yml
  when: seamless_package != '' and not ansible_check_mode

- name: Install the wheel beside the other releases
  when: seamless_package == '' and not ansible_check_mode
  block:
    - name: Make its virtual environment
      ansible.builtin.shell: umask 022 && /usr/bin/python3 -m venv --clear {{ seamless_release_folder | quote }}
      changed_when: true

    - name: Send the wheel
      ansible.builtin.copy:
        src: "{{ seamless_wheel }}"
        dest: "{{ seamless_release_folder }}/wheels/"
        mode: "0644"

    - name: Send the wheelhouse
      ansible.builtin.include_tasks: wheelhouse.yml
      when: seamless_wheelhouse != ''

    - name: Install the wheel and its dependencies
      ansible.builtin.shell:
        cmd: >-
          umask 022 && bin/pip install --quiet --no-cache-dir --disable-pip-version-check
          {{ '--no-index --find-links wheels' if seamless_wheelhouse else '' }}
          {{ ('wheels/' ~ seamless_wheel | basename ~ '[host]') | quote }} && rm -r wheels && sync -f . && touch complete
        chdir: "{{ seamless_release_folder }}"
      changed_when: true
