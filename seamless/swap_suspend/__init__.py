"""Internal. Takes memory from a VM: the `balloon`, the cgroup `cap`, and the `working_set` that a wake needs."""
