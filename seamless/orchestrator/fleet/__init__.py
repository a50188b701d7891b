"""Many hosts: a directory on etcd, commands from any host, and live migration. docs/fleet.md describes it."""
