---
- name: Look at the sink's archive
  ansible.builtin.stat:
    path: "{{ seamless_sink_archive }}"
    checksum_algorithm: sha256
    follow: true
  delegate_to: localhost
  become: false
  register: seamless_archive_file
  when: seamless_sink_archive != ''

- name: Look for the sink's image
  ansible.builtin.command:
    argv: [docker, image, inspect, "{{ seamless_sink_image }}"]
  environment: "{{ seamless_docker_environment }}"
  register: seamless_image
  changed_when: false
  failed_when: false
  check_mode: false

- name: Make the sink's image
  when: seamless_image.rc != 0 or (seamless_sink_archive != '' and seamless_archive_file.stat.checksum not in seamless_image.stdout)
  environment: "{{ seamless_docker_environment }}"
  block:
    - name: Name the image
      ansible.builtin.debug:
        msg: "To {{ 'import' if seamless_package or seamless_sink_archive else 'build' }}: {{ seamless_sink_image }}"
      changed_when: ansible_check_mode

    # The configuration is not written yet, so the two settings that matter come on standard input.
    - name: Take the package's image, or build one from Debian's packages
      ansible.builtin.command:
        argv: ["{{ seamless_release_folder }}/bin/python", -Im, seamless, sink-image, --config, /dev/stdin]
        stdin: |
          [daemon]
          docker_host = {{ seamless_docker_environment.DOCKER_HOST | to_json }}
          sink_image = {{ seamless_sink_image | to_json }}
      changed_when: true
      when: seamless_sink_archive == ''

    - name: Import the image
      when: seamless_sink_archive != '' and not ansible_check_mode
      block:
        - name: Send the archive
          ansible.builtin.copy:
            src: "{{ seamless_sink_archive }}"
            dest: "{{ seamless_root }}/sink.tar"
            mode: "0600"

        - name: Give the archive to Docker
          ansible.builtin.command:
            argv:
              - docker
              - import
              - --change=LABEL org.seamless.archive={{ seamless_archive_file.stat.checksum }}
              - "{{ seamless_root }}/sink.tar"
              - "{{ seamless_sink_image }}"
          changed_when: true
      always:
        - name: Remove the archive
          ansible.builtin.file:
            path: "{{ seamless_root }}/sink.tar"
            state: absent
