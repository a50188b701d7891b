#!/bin/sh
# boot.sh ROOT [SHARED_FOLDER...]: become the systemd of ROOT. Runs as PID 1 of new namespaces.
set -eu
root=$1
shift
[ $$ = 1 ] || { echo "boot.sh must be the first process of a new PID namespace" >&2; exit 1; }
read_only() { mount --bind "$1" "$1" && mount -o remount,bind,ro "$1"; }

mount --bind "$root" "$root"
cd "$root"
for folder; do
    mkdir -p ".$folder"
    mount --bind "$folder" ".$folder"
done

# Only the network's settings belong to this namespace.
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
for path in proc/sysrq-trigger proc/irq proc/bus; do
    [ ! -e $path ] || read_only $path
done
mount -t sysfs -o ro sysfs sys

# Each hierarchy shows only this cgroup namespace's part of it.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    mount -t cgroup2 cgroup2 sys/fs/cgroup
else
    mount -t tmpfs -o mode=755 tmpfs sys/fs/cgroup
    grep -E '^[^ ]+ /sys/fs/cgroup/[^/ ]+ cgroup2? ' /proc/self/mounts | while read -r _ target kind options _; do
        mkdir ".$target"
        mount -t "$kind" -o "$options" "$kind" ".$target"
    done
    find /sys/fs/cgroup -maxdepth 1 -type l -exec cp -P {} sys/fs/cgroup \;
    mount -o remount,ro sys/fs/cgroup
fi

mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/net dev/pts dev/shm
for device in null zero full random urandom tty net/tun kvm; do
    [ ! -e /dev/$device ] || cp -a /dev/$device dev/$device
done
mount -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts dev/pts
ln -s pts/ptmx dev/ptmx
mount -t tmpfs -o mode=755 tmpfs run

pivot_root . mnt
umount --lazy /mnt
mount --make-rshared /
# CAP_SYS_TIME stays, for the time namespaces of copies. The image has no program that sets the clock.
exec env -i container=other /usr/bin/setpriv \
    --bounding-set=-sys_module,-sys_rawio,-sys_boot,-syslog,-wake_alarm,-audit_control,-audit_read,-mac_admin \
    /lib/systemd/systemd
