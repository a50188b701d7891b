---
# Nothing here affects a service that runs.
- name: Make the folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: "0755"
  loop: ["{{ seamless_root }}/releases", /etc/seamless]

- name: Install the release's packages
  ansible.builtin.include_tasks: packages.yml
  vars:
    seamless_packages: >-
      {{ seamless_package_sets.base
         + (seamless_package_sets.libraries if seamless_package else [] if seamless_wheelhouse else seamless_package_sets.compiler)
         + ([] if seamless_package or seamless_sink_archive else seamless_package_sets.image_builder) }}

- name: Install the release
  ansible.builtin.include_tasks: release.yml
  when: seamless_release not in seamless_found.releases

- name: Provide Docker
  ansible.builtin.import_tasks: docker.yml

- name: Provide the sink's image
  ansible.builtin.import_tasks: sink_image.yml

- name: Let the machines trust each other
  ansible.builtin.import_tasks: trust.yml
