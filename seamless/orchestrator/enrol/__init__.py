"""Taking on an existing VM: its channel in libvirt, and the agent in the guest."""
