---
# As one archive, because the copy module takes several round trips for each file.
- name: Make a temporary file on the controller
  ansible.builtin.tempfile:
    suffix: .tar
  delegate_to: localhost
  become: false
  register: seamless_wheelhouse_archive

- name: Send the wheelhouse
  block:
    - name: Pack the wheelhouse
      ansible.builtin.command:  # noqa: command-instead-of-module
        argv: [tar, -chf, "{{ seamless_wheelhouse_archive.path }}", -C, "{{ seamless_wheelhouse }}", .]
      delegate_to: localhost
      become: false
      changed_when: true

    - name: Unpack the wheelhouse
      ansible.builtin.unarchive:
        src: "{{ seamless_wheelhouse_archive.path }}"
        dest: "{{ seamless_release_folder }}/wheels"
        extra_opts: [--no-same-owner, --no-same-permissions, --skip-old-files]
  always:
    - name: Remove the temporary file
      ansible.builtin.file:
        path: "{{ seamless_wheelhouse_archive.path }}"
        state: absent
      delegate_to: localhost
      become: false
