"""Throw-away Debian hosts: systemd containers that a controller's namespace reaches over SSH."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from seamless.lab import images, layout
from seamless.lab.take_down import lab_cgroups, take_down
from seamless.linux.programs import ProgramFailed, run
from seamless.linux.waiting import wait_until
from tests.rollout.artefacts import clean_root

CONTROLLER_NETNS = layout.netns_name("controller")
ON_CONTROLLER = ("nsenter", f"--net={layout.netns_path(CONTROLLER_NETNS)}")
SSH_CONFIG = layout.STATE / "ssh_config"

_HOSTS = layout.STATE / "hosts"
_KNOWN_HOSTS = layout.STATE / "known_hosts"


class CleanHost:
    def __init__(self, name: str, number: int) -> None:
        self.name = name
        self.address = f"198.19.1.{number}"
        self.mac = f"52:54:00:5e:01:{number:02x}"
        self.root = _HOSTS / name
        self.netns = layout.netns_name(name)
        # /proc/swaps is the machine's, so each host's file needs a name that tells it from the others.
        self.swap_file = f"/var/{name}.swap"

    def boot(self, shared: tuple[Path, ...] = ()) -> "CleanHost":
        """`shared` are folders of the machine's that the host sees under the same names."""
        run("cp", "-a", clean_root(), self.root, timeout=600)
        self._identify()
        self._plug_in()
        cgroups = [_child_cgroup(parent / self.name) for parent in lab_cgroups()]
        join = "".join(f"echo $$ > {cgroup}/cgroup.procs && " for cgroup in cgroups) + 'exec "$@"'
        command = [
            *("setsid", "--fork", "sh", "-c", join, "sh", "nsenter", f"--net={layout.netns_path(self.netns)}"),
            *("unshare", "--cgroup", "--pid", "--mount", "--ipc", "--uts", "--fork"),
            *(Path(__file__).with_name("boot.sh"), self.root, *shared),
        ]
        log = layout.LOGS / f"{self.name}.log"
        with log.open("wb") as output:
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, check=True, timeout=30)
        assert wait_until(self._is_up, 90, every_seconds=0.5), f"{self.name} did not boot: {log.read_text()}"
        return self

    def run(self, script: str, timeout: float = 120, stdin: bytes = b"") -> str:
        command = (*ON_CONTROLLER, "ssh", "-F", SSH_CONFIG, self.address, f"set -e; {script}")
        return run(*command, timeout=timeout, stdin=stdin).strip()

    def _is_up(self) -> bool:
        try:
            return self.run("systemctl is-system-running --wait || true") in ("running", "degraded")
        except ProgramFailed:
            return False

    def _identify(self) -> None:
        key = self.root / "etc/ssh/ssh_host_ed25519_key"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", self.name, "-f", key)
        trust(self.address, key)
        files = {
            "etc/hostname": f"{self.name}\n",
            "etc/hosts": f"127.0.0.1 localhost\n{self.address} {self.name}\n",
            "etc/resolv.conf": "",
            "etc/machine-id": f"{os.urandom(16).hex()}\n",
            "etc/apt/apt.conf.d/50no-route": 'Acquire::Retries "0";\n',
            "root/.ssh/authorized_keys": layout.SSH_KEY.with_suffix(".pub").read_text(),
        }
        images.write_files(self.root, files)

    def _plug_in(self) -> None:
        controller, inside = ("ip", "-n", CONTROLLER_NETNS), ("ip", "-n", self.netns)
        if not layout.netns_path(self.netns).exists():
            run("ip", "netns", "add", self.netns)
        peer = ("peer", "eth0", "address", self.mac, "netns", self.netns)
        run(*controller, "link", "add", self.name, "up", "master", "br0", "type", "veth", *peer)
        run(*inside, "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run(*inside, "link", "set", device, "up")


def trust(address: str, host_key: Path) -> None:
    with _KNOWN_HOSTS.open("a") as known:
        known.write(f"{address} {host_key.with_suffix('.pub').read_text()}")


def _child_cgroup(cgroup: Path) -> Path:
    cgroup.mkdir()
    if (cgroup / "cgroup.controllers").exists():  # On v2 a cgroup has only what its parent hands down.
        if cgroup.parent in lab_cgroups():
            for controller in {"cpu", "memory", "pids"} & set(
                (cgroup.parent / "cgroup.controllers").read_text().split()
            ):
                (cgroup.parent / "cgroup.subtree_control").write_text(f"+{controller}")
    elif (cgroup / "cpuset.cpus").exists():  # On v1 these start empty, and nothing could join.
        for name in ("cpuset.cpus", "cpuset.mems"):
            (cgroup / name).write_text((cgroup.parent / name).read_text())
    return cgroup


def set_up() -> None:
    assert layout.SUFFIX, "set SEAMLESS_LAB=ansible, as these tests take down the lab whose name they use"
    assert shutil.which("setpriv"), "these tests need util-linux"
    tear_down()
    images.ensure_ssh_keys()
    for folder in (_HOSTS, layout.LOGS):
        folder.mkdir(parents=True)
    for cgroup in lab_cgroups():
        _child_cgroup(cgroup)
    SSH_CONFIG.write_text(
        f"User root\nIdentityFile {layout.SSH_KEY}\nIdentitiesOnly yes\nBatchMode yes\nConnectTimeout 20\n"
        f"UserKnownHostsFile {_KNOWN_HOSTS}\nStrictHostKeyChecking yes\nUpdateHostKeys no\n"
    )
    controller = ("ip", "-n", CONTROLLER_NETNS)
    run("ip", "netns", "add", CONTROLLER_NETNS)
    run(*controller, "link", "set", "lo", "up")
    run(*controller, "link", "add", "br0", "up", "address", "52:54:00:5e:01:01", "type", "bridge")
    run(*controller, "address", "add", "198.19.1.1/24", "dev", "br0")


def tear_down() -> None:
    """Swap outlives the container that switched it on, and `take_down` knows only the lab's own file."""
    try:
        for file in _HOSTS.glob("*/var/*.swap"):
            with contextlib.suppress(ProgramFailed):  # If it is still on, `take_down` fails to remove it and says so.
                run("swapoff", file, timeout=600)
    finally:
        take_down()


@contextlib.contextmanager
def network() -> Iterator[None]:
    try:
        set_up()
        yield
    finally:
        if layout.SUFFIX:
            tear_down()
