"""Build the lab's images, once."""

import contextlib
import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from seamless.lab import layout
from seamless.linux.programs import run
from seamless.sink.image import SUITE, bootstrap, build_sink_archive

Report = Callable[[str], None]

# `criu` is for the first release's agent, which tests and benchmarks install.
_GUEST_PACKAGES = (
    *("linux-image-cloud-amd64", "tiny-initramfs", "systemd-sysv", "udev", "dbus", "libpam-systemd"),
    *("openssh-server", "nginx", "criu", "python3", "iproute2", "procps", "cron"),
)
# Emulation makes these slow, and a lab guest has no use for them.
_MASKED_UNITS = (
    *("serial-getty@ttyS0", "getty-static", "getty@tty1", "systemd-networkd-wait-online", "e2scrub_reap"),
    "NetworkManager",  # It would race networkd for the NIC, and could take its IPv6 address away.
)


def cached(name: str, recipe: object, build: Callable[[Path], None], report: Report, doing: str) -> Path:
    """The directory that `build` fills, made again only when the recipe changes."""
    folder = layout.CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    with _alone(name):
        if not (folder / "complete").exists():
            report(f"{doing} (once; cached in {folder})")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700)
            try:
                build(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / "complete").touch()
    return folder


@contextlib.contextmanager
def _alone(name: str) -> Iterator[None]:
    """Another lab may be building the same thing."""
    layout.CACHE.mkdir(parents=True, exist_ok=True)
    with (layout.CACHE / f".{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def ensure_ssh_keys() -> None:
    with _alone("ssh"):
        for key in (key for key in (layout.SSH_KEY, layout.SSH_HOST_KEY) if not key.exists()):
            key.parent.mkdir(exist_ok=True, mode=0o700)
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", key)


def sink_archive(report: Report) -> Path:
    def build(folder: Path) -> None:
        build_sink_archive(folder / "sink.tar")

    return cached("sink", SUITE, build, report, "Building the sink's image") / "sink.tar"


def guest_image(packages: Iterable[str], suite: str, report: Report) -> Path:
    """A directory with `disk.raw`, `vmlinuz` and `initrd.img`."""
    wanted = sorted({*_GUEST_PACKAGES, *packages})
    files = _guest_files()

    def build(folder: Path) -> None:
        root = folder / "root"
        bootstrap(root, wanted, suite=suite)
        write_files(root, files)
        for unit in _MASKED_UNITS:
            (root / f"etc/systemd/system/{unit}.service").symlink_to("/dev/null")
        run("chroot", root, "systemctl", "enable", "systemd-networkd")
        (kernel,) = root.glob("boot/vmlinuz-*")
        version = kernel.name.removeprefix("vmlinuz-")
        modules = "--include-modules=virtio_pci,virtio_blk,ext4"
        run("chroot", root, "mktirfs", "-o", "/boot/lab.img", "-m", "no", "-M", "no", modules, version, timeout=120)
        shutil.copy(kernel, folder / "vmlinuz")
        shutil.copy(root / "boot/lab.img", folder / "initrd.img")
        run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", "-d", root, folder / "disk.raw", "8G", timeout=600)
        shutil.rmtree(root)

    return cached("guest", (suite, wanted, files, _MASKED_UNITS), build, report, f"Building the {suite} guest")


def ssh_files() -> dict[str, str]:
    """What lets the lab's client log in as root."""
    return {
        "root/.ssh/authorized_keys": layout.SSH_KEY.with_suffix(".pub").read_text(),
        "etc/ssh/ssh_host_ed25519_key": layout.SSH_HOST_KEY.read_text(),
        "etc/ssh/ssh_host_ed25519_key.pub": layout.SSH_HOST_KEY.with_suffix(".pub").read_text(),
    }


def _guest_files() -> dict[str, str]:
    networks = {
        f"etc/systemd/network/{vm.name}.network": f"[Match]\nMACAddress={vm.mac}\n"
        f"[Network]\nAddress={vm.ipv4}/24\nAddress={vm.ipv6}/64\nIPv6AcceptRA=no\n"
        for vm in layout.VMS
    }
    # An empty hostname file leaves the name to the kernel's command line.
    return {"etc/fstab": "/dev/vda / ext4 noatime 0 0\n", "etc/hostname": "", **ssh_files(), **networks}


def write_files(root: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
