"""Internal. The libvirt domain and its memory: balloon, cgroup cap and strategies."""
