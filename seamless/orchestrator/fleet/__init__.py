"""Many hosts: a directory on etcd, commands from any host, and live migration. Start at `member`."""
