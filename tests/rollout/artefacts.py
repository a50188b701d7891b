"""What a rollout starts from: a clean root file system, a wheelhouse, and wheels of this source tree."""

import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import yaml

from seamless.lab import images
from seamless.linux.programs import run
from seamless.protocol.release import VERSION
from seamless.sink.image import bootstrap

SOURCE = Path(__file__).parents[2]
ANSIBLE = SOURCE / "ansible"

_SUITE = "bookworm"
_INSTALLED = ("systemd-sysv", "dbus", "openssh-server", "python3")
# These would act on the machine's kernel or devices.
_MASKED = (
    *("systemd-udevd.service", "systemd-udevd-control.socket", "systemd-udevd-kernel.socket"),
    *("systemd-udev-trigger.service", "systemd-sysctl.service", "systemd-modules-load.service", "modprobe@.service"),
    *("systemd-binfmt.service", "proc-sys-fs-binfmt_misc.automount", "proc-sys-fs-binfmt_misc.mount"),
    *("systemd-timesyncd.service", "systemd-journald-audit.socket", "systemd-random-seed.service"),
    *("systemd-pstore.service", "systemd-remount-fs.service", "kmod-static-nodes.service", "apparmor.service"),
    *("sys-kernel-config.mount", "sys-kernel-debug.mount", "sys-kernel-tracing.mount", "dev-hugepages.mount"),
    *("sys-fs-fuse-connections.mount", "console-getty.service", "getty-static.service", "getty@.service"),
    *("fstrim.timer", "e2scrub_all.timer", "e2scrub_reap.service", "apt-daily.timer", "apt-daily-upgrade.timer"),
)


def clean_root() -> Path:
    """Debian with systemd, sshd and Python. The roles' packages are in APT's cache, and not installed."""
    sets = yaml.safe_load((ANSIBLE / "roles/seamless/vars/main.yml").read_text())["seamless_package_sets"]
    wanted = sorted({name for names in sets.values() for name in names})

    def build(folder: Path) -> None:
        root = folder / "root"
        bootstrap(root, _INSTALLED, suite=_SUITE)
        shutil.copy("/etc/hosts", root / "etc/hosts")
        run("chroot", root, "apt-get", "update", timeout=600)
        run("chroot", root, "apt-get", "install", "-dy", "--no-install-recommends", *wanted, timeout=1800)
        for unit in _MASKED:
            (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
        for key in root.glob("etc/ssh/ssh_host_*"):
            key.unlink()

    return (
        images.cached("clean-host", (_SUITE, _INSTALLED, _MASKED, wanted), build, print, "Building a clean host")
        / "root"
    )


def wheelhouse() -> Path:
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["host"]]
    assert sys.version_info[:2] == (3, 11), "the wheelhouse is for Debian 12's Python 3.11, so it must be built by that"

    def build(folder: Path) -> None:
        _pip_wheel(folder / "wheels", "--constraint", SOURCE / "requirements.lock", *wanted)

    return images.cached("wheelhouse", wanted, build, print, "Building a wheelhouse") / "wheels"


def wheel(folder: Path, label: str, edits: dict[str, tuple[str, str]] | None = None) -> Path:
    """This tree as the release VERSION+label. `edits` gives an old and a new text for each file to change."""
    edits = {"seamless/protocol/release.py": (f'"{VERSION}"', f'"{VERSION}+{label}"'), **(edits or {})}
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for package in ("seamless", "ryu_apps"):
            shutil.copytree(SOURCE / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
        for file in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(SOURCE / file, copy)
        for file, (old, new) in edits.items():
            text = (copy / file).read_text()
            assert old in text, f"{file} no longer has {old!r}"
            (copy / file).write_text(text.replace(old, new))
        _pip_wheel(folder, "--no-deps", copy)
    (built,) = folder.glob(f"*+{label}-*.whl")
    return built


def _pip_wheel(folder: Path, *arguments: str | Path) -> None:
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", folder, *arguments, timeout=1800)
