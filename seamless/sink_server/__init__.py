"""Internal. Runs sinks for the VMs of other hosts. Start at `server`; `messages` is its protocol."""
