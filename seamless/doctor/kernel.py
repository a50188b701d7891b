"""What parking needs from the host's kernel."""

import re
from pathlib import Path

from seamless.linux import procfs
from seamless.protocol.api import Finding

_OLDEST_KERNEL = (5, 10)
_GIB = 1 << 30
_ADD_SWAP = (
    "run `fallocate -l {size}G {file} && chmod 600 {file} && mkswap {file} && swapon {file}`, and list it in /etc/fstab"
)


def check_processor(machine: str) -> Finding:
    if machine == "x86_64":
        return Finding("processor", "ok", "x86-64")
    return Finding("processor", "problem", f"{machine} is not supported", "use an x86-64 host")


def check_release(release: str) -> Finding:
    if tuple(map(int, re.findall(r"\d+", release)[:2])) >= _OLDEST_KERNEL:
        return Finding("kernel", "ok", release)
    return Finding("kernel", "problem", f"{release} is older than 5.10", "boot Linux 5.10 or later")


def check_features(root: Path) -> list[Finding]:
    rebuild = "boot a kernel with CONFIG_{}=y, as the distributions' own are"
    features = (
        (
            "proc/sys/kernel/ns_last_pid",
            Finding(
                "checkpoint/restore",
                "problem",
                "a guest's servers cannot be copied to answer for it while it is parked",
                rebuild.format("CHECKPOINT_RESTORE"),
            ),
        ),
        (
            "proc/self/ns/time",
            Finding(
                "time namespaces",
                "problem",
                "the copies that answer for a parked VM cannot keep its clock",
                rebuild.format("TIME_NS"),
            ),
        ),
        (
            "dev/net/tun",
            Finding(
                "tap devices", "problem", "packets for a parked VM cannot be held until it wakes", "run `modprobe tun`"
            ),
        ),
    )
    found = [
        Finding(lack.check, "ok", "available")
        if _opens(root / path)
        else Finding(lack.check, lack.level, f"/{path} cannot be opened, so {lack.detail}", lack.fix)
        for path, lack in features
    ]
    if _opens(root / "dev/kvm") and procfs.cpu_virtualises(f"{root}/proc/cpuinfo"):
        return [*found, Finding("KVM", "ok", "available")]
    cure = "turn on virtualisation in the firmware, and run `modprobe kvm_intel` or `modprobe kvm_amd`"
    return [*found, Finding("KVM", "warning", "it is missing, so VMs are emulated, and park and wake slowly", cure)]


def _opens(path: Path) -> bool:
    """A device's node can exist without its driver."""
    try:
        path.open("rb").close()
    except OSError:
        return False
    return True


def check_swap(root: Path, guests_bytes: int, needed: bool) -> Finding:
    """`guests_bytes` is the memory of the running VMs, and `needed` whether `swap` is the default strategy."""
    match = re.search(r"^SwapTotal:\s+(\d+) kB", (root / "proc/meminfo").read_text(), re.MULTILINE)
    swap_bytes = int(match[1]) << 10 if match else 0
    file = "/var/seamless.swap" if (root / "swapfile").exists() else "/swapfile"
    fix = _ADD_SWAP.format(size=max(4, -((swap_bytes - guests_bytes) // _GIB)), file=file)
    if not swap_bytes:
        level = "problem" if needed else "warning"
        return Finding("swap", level, "there is none, so the `swap` strategy cannot free memory", fix)
    detail = f"{swap_bytes / _GIB:.1f} GiB, for running VMs of {guests_bytes / _GIB:.1f} GiB"
    if swap_bytes < guests_bytes:
        return Finding("swap", "warning", f"{detail}: they may not all fit", fix)
    if (root / "proc/sys/vm/swappiness").read_text().strip() == "0":
        detail = "vm.swappiness is 0, so no VM goes into swap on cgroup v1, or before Linux 6.11"
        return Finding("swap", "warning", detail, "run `sysctl vm.swappiness=1`, and set it in /etc/sysctl.d")
    return Finding("swap", "ok", detail)


def check_page_merging(root: Path) -> Finding:
    switch = root / "sys/kernel/mm/ksm/run"
    if not switch.exists() or switch.read_text().strip() != "1":
        return Finding("page merging", "ok", "KSM is off")
    detail = "KSM is on: a park frees less than it reports, and can swap out pages that running VMs share"
    return Finding("page merging", "warning", detail, "give VMs that park <memoryBacking><nosharepages/>, or stop KSM")


def check_memory_cgroup(root: Path) -> Finding:
    for target, kind, options in _mounts(root):
        directory = root / target.relative_to("/")
        if kind == "cgroup" and "memory" in options:
            return _swap_accounting("v1", (directory / "memory.memsw.usage_in_bytes").exists())
        if kind == "cgroup2" and "memory" in (directory / "cgroup.controllers").read_text().split():
            # The root cgroup has none of these files itself.
            uncounted = any(directory.glob("*/memory.current")) and not any(directory.glob("*/memory.swap.current"))
            return _swap_accounting("v2", not uncounted)
    fix = "remove cgroup_disable=memory from the kernel's command line, or add cgroup_enable=memory, and reboot"
    return Finding(
        "memory cgroup",
        "problem",
        "the kernel's memory controller is off, so a VM's memory cannot be moved to swap",
        fix,
    )


def _swap_accounting(version: str, counted: bool) -> Finding:
    if counted:
        return Finding("memory cgroup", "ok", f"{version}, with swap accounting")
    detail = f"{version}, without swap accounting, so the swap that each VM uses is not counted"
    return Finding("memory cgroup", "warning", detail, "add swapaccount=1 to the kernel's command line, and reboot")


def check_run_dir(root: Path, run_dir: Path, daemon_pid: int | None = None) -> Finding:
    """The daemon may have mounts of its own, as in a container or in the lab."""
    resolved = (root / run_dir.absolute().relative_to("/")).resolve()
    above = [mount for mount in _mounts(root, daemon_pid) if resolved.is_relative_to(root / mount[0].relative_to("/"))]
    # Of two mounts in one place, the later hides the earlier.
    _, kind, _ = max(
        reversed(above), key=lambda mount: len(mount[0].parts), default=(root, "an unknown file system", [])
    )
    if kind in ("tmpfs", "ramfs"):
        return Finding("run_dir", "ok", f"{run_dir} is on {kind}")
    detail = (
        f"{run_dir} is on {kind}, so snapshots of guests' processes, with their private keys, would be written to disk"
    )
    return Finding("run_dir", "problem", detail, "set run_dir under [daemon] to a directory on tmpfs, or mount one")


def _mounts(root: Path, pid: int | None = None) -> list[tuple[Path, str, list[str]]]:
    mounts = []
    table = root / f"proc/{pid}/mounts"
    for line in (table if table.exists() else root / "proc/self/mounts").read_text(errors="replace").splitlines():
        _, target, kind, options = line.split(" ")[:4]
        target = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), target)
        mounts.append((Path("/", target), kind, options.split(",")))
    return mounts
