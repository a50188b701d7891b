---
- name: See that what is in the swap file fits in memory
  ansible.builtin.command:
    argv:
      - awk
      - -v
      - device={{ '/dev/mapper/seamless-swap' if seamless_found.swap.encrypted else seamless_found.swap.file }}
      - |
        BEGIN { ("readlink -m " device) | getline device }
        $1 == device { used = $4 }
        $1 == "MemAvailable:" { free = $2 }
        END { if (used > free) { print device " holds " used " KiB, and only " free " KiB of memory are free"; exit 1 } }
      - /proc/swaps
      - /proc/meminfo
  changed_when: false
  check_mode: false

- name: Switch the swap off
  ansible.builtin.systemd_service:
    name: seamless-swap.service
    state: stopped
    enabled: false

# The kernel refuses to remove a file that is still swapped to, and then the unit stays too.
- name: Remove the swap file
  ansible.builtin.file:
    path: "{{ seamless_found.swap.file }}"
    state: absent

- name: Remove the swap's unit
  ansible.builtin.include_tasks: remove_unit.yml
  vars:
    seamless_unit: seamless-swap.service
