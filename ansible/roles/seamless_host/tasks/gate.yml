---
- name: Ask the doctor
  ansible.builtin.command:
    argv: ["{{ seamless_program }}", doctor, --json]
  environment: "{{ seamless_host_environment }}"
  register: seamless_host_doctor
  until: seamless_host_doctor.rc == 0
  retries: 2
  delay: 2
  changed_when: false
  failed_when: false

- name: Judge the findings
  vars:
    seamless_host_findings: >-
      {{ (seamless_host_doctor.stdout | from_json if seamless_host_doctor.stdout is match('\s*\[') else [])
         | rejectattr('level', 'eq', 'ok') | list }}
    seamless_host_report: >-
      {% for each in seamless_host_findings %}{{ each.level }}: {{ each.check }}: {{ each.detail }}; {{ each.fix }}. {% endfor %}
  block:
    - name: Refuse a host that fails the doctor
      ansible.builtin.fail:
        msg: "`seamless doctor` says: {{ seamless_host_report }}{{ seamless_host_doctor.stderr }}"
      when: seamless_host_doctor.rc != 0 or (seamless_strict | bool and seamless_host_findings | length > 0)

    - name: Pass on the doctor's warnings
      ansible.builtin.debug:
        msg: "{{ seamless_host_report }}"
      when: seamless_host_findings | length > 0
