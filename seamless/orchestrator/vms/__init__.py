"""The host's VMs. `registry` has one entry for each, by UUID, and `reports` says how they are."""
