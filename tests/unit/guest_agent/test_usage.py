"""Usage counters, inhibitors, the park request and the hooks."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from seamless.guest_agent import hooks, park_request
from seamless.guest_agent.usage import UsageMeter, inhibitors, measure_usage
from seamless.linux import systemd
from seamless.protocol.errors import Refused

AGENT = (sys.executable, "-c", "from seamless.guest_agent.main import main; main()")


def write(path: Path, text: str, mode: int = 0o644) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def set_disks(root: Path, **sectors: int) -> None:
    write(root / "proc/diskstats", "".join(f"8 0 {name} 1 0 {n} 0 1 0 {n} 0 0 0 0\n" for name, n in sectors.items()))


@pytest.fixture
def root(tmp_path: Path) -> Path:
    write(tmp_path / "proc/stat", "cpu  500000 100000 200000 9999999 7777 100000 100000 5555 0 0\n")
    write(tmp_path / "proc/net/unix", "Num RefCount Protocol Flags Type St Inode Path\n")
    set_disks(tmp_path)
    for directory in ("run/seamless-agent", "sys/block/vda/device", "sys/block/vdb/device", "sys/block/dm-0"):
        (tmp_path / directory).mkdir(parents=True)
    return tmp_path


def test_cpu_leaves_out_waiting_stolen_and_own_time(root: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    meter = UsageMeter(root)
    monkeypatch.setattr(os, "times", lambda: os.times_result((1, 2, 3, 4, 99)))
    assert meter.measure().cpu_busy_seconds == 9990
    monkeypatch.setattr(os, "times", lambda: os.times_result((5, 2, 3, 4, 99)))
    assert meter.measure().cpu_busy_seconds == 9990


def test_only_whole_disks_count_and_an_unplugged_one_takes_nothing_back(root: Path) -> None:
    meter = UsageMeter(root)
    set_disks(root, vda=10, vda1=10, vdb=5, **{"dm-0": 10})
    assert meter.measure().disk_bytes == 30 * 512
    set_disks(root, vda=11)
    assert meter.measure().disk_bytes == 32 * 512


def test_the_most_recently_used_terminal_counts(root: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert UsageMeter(root).measure().login_idle_seconds is None
    for name, stamps in {"pts/0": (100, 700), "pts/1": (5000, 300), "pts/ptmx": (999, 999), "tty1": (600, 1)}.items():
        os.utime(write(root / "dev" / name, ""), stamps)
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    assert UsageMeter(root).measure().login_idle_seconds == 300


@pytest.mark.parametrize(
    ("processes", "counts"),
    [
        ([("upgrade.service", True)], False),
        ([("upgrade.service", False)], False),  # between two runs of dpkg
        ([("upgrade.service", False), ("session-1.scope", True)], True),
        ([("other.service", False)], True),
    ],
)
def test_a_scheduled_jobs_own_terminal_is_nobodys_login(root: Path, processes: list, counts: bool) -> None:
    master, slave = os.openpty()
    with open(master), open(slave):
        (root / "dev/pts").mkdir(parents=True)
        (root / "dev/pts/3").symlink_to(os.ttyname(slave))
        for pid, (unit, has_it) in enumerate(processes, 5_000_001):
            write(root / f"proc/{pid}/stat", f"{pid} (a) S 1 0 0 {os.fstat(slave).st_rdev * has_it}{' 0' * 15}")
            write(root / f"proc/{pid}/cgroup", f"0::/system.slice/{unit}\n")
        assert UsageMeter(root).measure(timer_units={"upgrade.service"}).terminal == "pts/3" * counts


@pytest.mark.parametrize(
    ("what", "mode", "by_itself", "by_command"),
    [("sleep:shutdown", "block", 1, 1), ("idle", "block", 1, 0), ("sleep", "delay", 0, 0), ("shutdown", "block", 0, 0)],
)
def test_logind_s_inhibitors(root: Path, what: str, mode: str, by_itself: int, by_command: int) -> None:
    write(root / "run/systemd/inhibit/3", f"# private\nWHAT={what}\nMODE={mode}\nPID=77\nWHY=a=backup\n")
    assert UsageMeter(root).measure().inhibitors == ("a=backup (pid 77)",) * by_itself
    assert len(inhibitors(root)) == by_command


def test_the_real_kernel_files_are_understood() -> None:
    first, second = measure_usage(), measure_usage()
    assert 0 <= first.cpu_busy_seconds <= second.cpu_busy_seconds
    assert 0 <= first.disk_bytes <= second.disk_bytes


@pytest.fixture
def inhibitor() -> Iterator[subprocess.Popen[bytes]]:
    command = [*AGENT, "inhibit", "--why", "nightly\nbackup", "--", "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin and process.stdout
        process.stdin.write(b"started\n")
        process.stdout.readline()
        yield process


def test_an_inhibitor_vanishes_with_its_process(inhibitor: subprocess.Popen[bytes]) -> None:
    entry = f"nightly backup (pid {inhibitor.pid})"
    assert entry in inhibitors()
    inhibitor.kill()
    inhibitor.wait()
    assert entry not in inhibitors()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--", "sh", "-c", "exit 7"], 7),
        (["--why", "é" * 500, "true", "--why"], 0),
        (["--", "sh", "-c", "kill $$"], 128 + signal.SIGTERM),
        (["--", "/no/such/program"], 127),
        (["--", "/"], 126),
        (["--"], 2),
    ],
)
def test_inhibit_passes_on_the_exit_status(arguments: list[str], status: int) -> None:
    done = subprocess.run([*AGENT, "inhibit", *arguments], capture_output=True)
    assert done.returncode == status
    assert b"Traceback" not in done.stderr


def test_a_park_request_is_consumed_or_lapses(root: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    park_request.request_park(root)
    assert UsageMeter(root).measure().park_requested
    hooks.before_park(root)
    assert not UsageMeter(root).measure().park_requested
    park_request.request_park(root)
    monkeypatch.setattr(park_request, "LIFETIME_SECONDS", 0)
    assert not UsageMeter(root).measure().park_requested


def test_a_park_request_needs_the_agent(tmp_path: Path) -> None:
    with pytest.raises(Refused, match="systemctl start"):
        park_request.request_park(tmp_path)


def test_hooks_run_in_order_until_one_refuses(root: Path) -> None:
    directory, log = root / "etc/seamless-agent/before-park.d", root / "log"
    for name in ("20-b", "10-a.sh", "10-a.sh~", "15.dpkg-old", ".hidden", "40-never"):
        write(directory / name, f"#!/bin/sh\necho {name} >> {log}\n", 0o755)
    write(directory / "README", "not executable")
    write(directory / "30-database", "#!/bin/sh\necho replication lags >&2\nexit 3\n", 0o755)
    with pytest.raises(Refused, match="hook 30-database ended with status 3: replication lags"):
        hooks.before_park(root)
    assert log.read_text().split() == ["10-a.sh", "20-b"]


def test_a_hook_that_hangs_refuses(root: Path) -> None:
    write(root / "etc/seamless-agent/before-park.d/slow", "#!/bin/sh\nexec sleep 600\n", 0o755)
    with pytest.raises(Refused, match="slow did not finish"):
        hooks.before_park(root, deadline_seconds=0.2)


def test_after_wake_does_not_wait_and_goes_on_after_a_failure(root: Path) -> None:
    directory, pipe = root / "etc/seamless-agent/after-wake.d", root / "pipe"
    os.mkfifo(pipe)
    write(directory / "1-broken", "no interpreter line", 0o755)
    write(directory / "2-waits", f"#!/bin/sh\necho ran > {pipe}\n", 0o755)
    hooks.after_wake(root)
    assert pipe.read_text() == "ran\n"


@pytest.mark.parametrize("prefix", ["", "@"])
def test_notify_reaches_the_manager(prefix: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    address = f"{prefix}{tmp_path}/n"
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    systemd.notify("nobody listens yet")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0", len(prefix)))
        systemd.notify("READY=1")
        assert manager.recv(100) == b"READY=1"


def test_the_watchdog_is_fed_twice_in_its_period_by_its_own_process(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("WATCHDOG_USEC", "60000000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))
    assert systemd.watchdog_interval_seconds() == 30
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))
    assert systemd.watchdog_interval_seconds() is None
