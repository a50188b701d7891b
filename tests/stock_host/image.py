"""The disk of a Debian 13 host as an operator has it: libvirt, AppArmor and a guest, and no Docker or compiler."""

import shutil
from pathlib import Path

from seamless.lab import images, layout
from seamless.linux.programs import run
from seamless.sink.image import SUITE, bootstrap

PACKAGES = (
    *("linux-image-amd64", "tiny-initramfs", "systemd-sysv", "udev", "dbus", "libpam-systemd", "apparmor"),
    *("libvirt-daemon-system", "libvirt-clients", "qemu-system-x86", "qemu-utils", "dnsmasq-base", "iptables"),
    *("openssh-server", "iproute2", "iputils-ping", "procps", "curl", "python3", "nftables"),
)
# The host has no way out, so APT finds these in a folder. They are what our package and `seamless setup` ask for.
OFFERED = (
    *("docker.io", "python3-bcrypt", "python3-cryptography", "python3-libvirt", "python3-nacl"),
    *("python3-netaddr", "python3-requests", "python3-yaml"),
)
GUEST_ADDRESS, GUEST_MAC = "192.168.122.10", "52:54:00:5e:01:01"
# It has no end: a renewal would wake the guest in one of the slow tests, and the cached host would outlive it.
LEASE = f"<host mac='{GUEST_MAC}' ip='{GUEST_ADDRESS}'><lease expiry='0'/></host>"
INTERFACE = f"""
    <interface type='network'>
      <mac address='{GUEST_MAC}'/><source network='default'/><model type='virtio'/><rom enabled='no'/>
      <filterref filter='clean-traffic'/>
    </interface>"""
GUEST = f"""
<domain type='kvm'>
  <name>web1</name>
  <memory unit='MiB'>512</memory>
  <os>
    <type arch='x86_64' machine='pc'>hvm</type>
    <kernel>/var/lib/libvirt/boot/vmlinuz</kernel>
    <initrd>/var/lib/libvirt/boot/initrd.img</initrd>
    <cmdline>root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 systemd.hostname=web1 ip=eth0:dhcp mitigations=off
      systemd.default_timeout_start_sec=900</cmdline>
  </os>
  <features><acpi/></features>
  <cpu mode='host-passthrough'/>
  <devices>
    <disk type='file'><source file='/var/lib/libvirt/images/web1.img'/><target dev='vda' bus='virtio'/></disk>
    <controller type='usb' model='none'/>
    <controller type='virtio-serial'/>{INTERFACE}
    <serial type='file'><source path='/var/log/libvirt/qemu/web1-console.log'/></serial>
    <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
    <memballoon model='virtio' autodeflate='on'/>
  </devices>
</domain>""".replace("off\n     ", "off")
_MASKED = (
    *("serial-getty@ttyS0.service", "getty-static.service", "getty@tty1.service", "e2scrub_reap.service"),
    *("systemd-networkd-wait-online.service", "apt-daily.timer", "apt-daily-upgrade.timer", "fstrim.timer"),
)


def _files():
    return {
        **images.ssh_files(),
        "etc/fstab": "/dev/vda / ext4 noatime 0 0\n",
        "etc/hostname": "stock\n",
        "etc/hosts": "127.0.0.1 localhost stock\n",
        "etc/systemd/network/eth0.network": "[Match]\nName=eth0\n[Network]\nAddress=10.0.2.15/24\n",
        "etc/apt/sources.list": "deb [trusted=yes] file:/srv/offered ./\n",
        "root/.ssh/id_ed25519": layout.SSH_KEY.read_text(),
        "root/.ssh/known_hosts": "* " + layout.SSH_HOST_KEY.with_suffix(".pub").read_text(),
        "var/lib/systemd/linger/root": "",
    }


def host_image():
    """A folder with `disk.raw`, and with `root`, which has the kernel and a QEMU that can emulate a KVM host."""
    images.ensure_ssh_keys()
    guest, files = images.guest_image((), SUITE, print), _files()

    def build(folder):
        root = folder / "root"
        bootstrap(root, PACKAGES)
        _offer(root, folder)
        images.write_files(root, files)
        for key in ("root/.ssh/id_ed25519", "etc/ssh/ssh_host_ed25519_key"):
            (root / key).chmod(0o600)
        for unit in _MASKED:
            (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
        run("chroot", root, "systemctl", "enable", "systemd-networkd")
        (kernel,) = root.glob("boot/vmlinuz-*")
        options = ("-o", "/boot/lab.img", "-m", "no", "-M", "no", "--include-modules=virtio_pci,virtio_blk,ext4")
        run("chroot", root, "mktirfs", *options, kernel.name.removeprefix("vmlinuz-"), timeout=300)
        for name in ("vmlinuz", "initrd.img"):
            shutil.copy(guest / name, root / "var/lib/libvirt/boot")
        run("cp", "--sparse=always", guest / "disk.raw", disk := root / "var/lib/libvirt/images/web1.img", timeout=600)
        run("mkfs.ext4", "-q", "-d", root, folder / "disk.raw", "32G", timeout=1200)
        disk.unlink()

    return images.cached(
        "stock-host", (PACKAGES, OFFERED, files, _MASKED, guest.name), build, print, "Building the host"
    )


def _offer(root: Path, scratch: Path):
    """With this machine's APT, which knows the way to the mirror, and the host's list of what it has."""
    offered, lists = root / "srv/offered", scratch / "lists"
    for folder in (offered / "partial", lists / "partial"):
        folder.mkdir(parents=True)
    places = {
        "Dir::State::status": root / "var/lib/dpkg/status",
        "Dir::State::lists": lists,
        "Dir::Etc::sourcelist": root / "etc/apt/sources.list",
        "Dir::Etc::sourceparts": "-",
        "Dir::Etc::trustedparts": root / "etc/apt/trusted.gpg.d",
        "Dir::Cache": scratch,
        "Dir::Cache::archives": offered,
    }
    apt = ("apt-get", "-qq", *(f"-o{name}={value}" for name, value in places.items()))
    run(*apt, "update", timeout=600)
    run(*apt, "install", "--download-only", "--no-install-recommends", *OFFERED, timeout=1200)
    (offered / "Packages").write_text(run("dpkg-scanpackages", ".", cwd=offered, timeout=300))
    shutil.rmtree(lists)
