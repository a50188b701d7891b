---
seamless_host_environment:
  SEAMLESS_SOCKET: "{{ seamless_daemon.socket | default('/run/seamless/api.sock') }}"
seamless_host_show_units:
  - systemctl
  - show
  - --property=ActiveState,UnitFileState,InvocationID
  - seamless.service
  - seamless-wake.service
