---
seamless_guest_host: ""
seamless_guest_name: "{{ inventory_hostname }}"
seamless_guest_criu: true
