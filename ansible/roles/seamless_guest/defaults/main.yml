---
seamless_guest_host: ""
seamless_guest_name: "{{ inventory_hostname }}"
