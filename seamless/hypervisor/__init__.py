"""Internal. All use of libvirt. `machine` says what the daemon needs of a hypervisor, and `domain` provides it."""
