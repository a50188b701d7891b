"""The timers of a real `systemd --user`, which runs as nobody in namespaces and a cgroup of its own."""

import math
import os
import re
import subprocess
from datetime import datetime

import pytest

from seamless.guest_agent import timers
from seamless.linux import cgroups, dbus
from seamless.linux.programs import run
from seamless.protocol.errors import SeamlessError
from seamless.protocol.patience import Patience
from tests.driving import eventually
from tests.unit.fake_systemd import FakeSystemd
from tests.users import OWNER

TIMERS = {
    "calendar": "OnCalendar=2199-01-01\nRandomizedDelaySec=1h",
    "once": "OnActiveSec=1h 3.5s",
    "repeating": "OnActiveSec=1ms\nOnUnitActiveSec=1d",
    "both": "OnStartupSec=1ms\nOnUnitInactiveSec=2h\nOnCalendar=2199-01-01",
    "running": "OnActiveSec=1ms\nOnUnitActiveSec=1h",
    "elapsed": "OnActiveSec=1ms",
    "zone": "OnTimezoneChange=yes",
}
RUNTIME = f"run/user/{OWNER}"
AS_USER = f"setpriv --reuid {OWNER} --regid {OWNER} --clear-groups env -i TZ=UTC XDG_RUNTIME_DIR=/{RUNTIME}"
START = f"""
echo $$ > "$1/cgroup.procs"
exec unshare --mount --net --cgroup sh -ec 'mount -t cgroup2 none /sys/fs/cgroup; mount --bind "$0" /run
exec {AS_USER} HOME=/run SYSTEMD_UNIT_PATH=/{RUNTIME}/systemd/user /lib/systemd/systemd --user' "$2"
"""


@pytest.fixture
def systemctl(tmp_path):
    units = tmp_path / RUNTIME / "systemd/user"
    units.mkdir(parents=True)
    (tmp_path / "run/systemd/system").mkdir(parents=True)
    (units / "default.target").write_text(f"[Unit]\nWants={' '.join(f'{name}.timer' for name in TIMERS)}\n")
    alone = "[Unit]\nDefaultDependencies=no\n"
    for name, settings in TIMERS.items():
        command = "sleep 600" if name == "running" else "true"
        (units / f"{name}.timer").write_text(f"{alone}[Timer]\nAccuracySec=1ms\n{settings}\n")
        (units / f"{name}.service").write_text(f"{alone}[Service]\nExecStart=/bin/{command}\n")
    cgroup = cgroups.cgroups_of(os.getpid())[cgroups.UNIFIED] / f"timers-test-{os.getpid()}"
    cgroup.mkdir()
    run("chown", "-R", str(OWNER), cgroup, tmp_path / RUNTIME)
    manager = subprocess.Popen(["sh", "-ec", START, "sh", cgroup, tmp_path / "run"])
    try:
        eventually((tmp_path / RUNTIME / "systemd/private").exists, 60)
        with FakeSystemd(tmp_path / "run/systemd/private"):
            yield lambda *words: run(
                "nsenter", f"-t{manager.pid}", "-m", *AS_USER.split(), "systemctl", "--user", *words
            )
    finally:
        (cgroup / "cgroup.kill").write_text("1")
        manager.wait()
        eventually(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), 60)
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)


def test_the_timers_are_those_that_systemctl_shows(systemctl, tmp_path):
    def shown(name, field):
        return systemctl("show", "--value", "-p", field, f"{name}.timer").strip()

    def seconds(name, field):
        return pytest.approx(timers.span_seconds(shown(name, field)), abs=1e-6, rel=0)

    def calendar(name):
        return datetime.fromisoformat(f"{shown(name, 'NextElapseUSecRealtime')[4:23]}Z").timestamp()

    def waiting(name, calendar_at, setting, span, recurs):
        elapse = timers.span_seconds(re.search(f"{setting}=.*next_elapse=(.*) }}", shown(name, "TimersMonotonic"))[1])
        countdown = timers.Countdown(pytest.approx(elapse - span, abs=1e-6, rel=0), span, recurs)
        return calendar_at, seconds(name, "NextElapseUSecMonotonic"), (countdown,), recurs, "nobody"

    states = dict.fromkeys(TIMERS, "waiting") | {"running": "running", "elapsed": "elapsed"}
    ran = ("repeating", "both", "running", "elapsed")
    eventually(lambda: all(shown(name, "LastTriggerUSecMonotonic") != "0" for name in ran), 60)
    eventually(lambda: {name: shown(name, "SubState") for name in TIMERS} == states, 60)
    expected = {
        "both": waiting("both", calendar("both"), "OnUnitInactiveUSec", 7200, True),
        "calendar": (calendar("calendar"), math.inf, (), True, "nobody"),
        "once": waiting("once", math.inf, "OnActiveUSec", 3603.5, False),
        "repeating": waiting("repeating", math.inf, "OnUnitActiveUSec", 86400, True),
        "running": (math.inf, math.inf, (), True, "nobody", seconds("running", "LastTriggerUSecMonotonic")),
        "zone": (math.inf, math.inf, (), False, "nobody"),
    }
    assert sorted(timers.active_timers(tmp_path), key=lambda timer: timer.name) == [
        timers.Timer(f"{name}.timer", f"{name}.service", *values) for name, values in expected.items()
    ]


def test_a_user_s_socket_on_which_another_listens_is_refused(tmp_path):
    with FakeSystemd(path := tmp_path / "private"):
        os.chown(path, OWNER, OWNER)
        with pytest.raises(SeamlessError, match="another user"), dbus.connect(path, OWNER, Patience(20)):
            pass
