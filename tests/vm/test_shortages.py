"""A park on a host or a guest that lacks something."""

import io
import json
import threading
import zipfile
from pathlib import Path

import pytest

import seamless
from seamless.client import Refused, RolledBack
from tests.vm.real_vm import PATIENT


def test_on_cgroup_v2_a_cap_that_cannot_be_reached_kills_nothing(vm):
    archive, source = io.BytesIO(), Path(seamless.__file__).parent
    with zipfile.ZipFile(archive, "w") as files:
        for path in (
            source / "__init__.py",
            *(each for part in ("linux", "protocol", "swap_suspend") for each in source.glob(f"{part}/*.py")),
        ):
            files.write(path, path.relative_to(source.parent))
    login = vm.login()
    vm.run("cat > /run/cap.zip", archive.getvalue())
    assert login.run("stat -fc %T /sys/fs/cgroup; swapon") == "cgroup2fs"
    outcomes = json.loads(
        vm.run("PYTHONPATH=/run/cap.zip python3", Path(__file__).with_name("squeeze_in_guest.py").read_bytes())
    )
    unharmed = [100, True, ["max", "max"]]
    assert outcomes == {"memory.reclaim": unharmed, "memory.high": unharmed, "memory.max": -9}


@pytest.mark.long
def test_swap_that_runs_out_in_the_middle_of_a_park_undoes_it(vm):
    """The machine's swap is others' too, so this VM's cgroup loses the use of it instead."""
    login = vm.login(*PATIENT)
    login.run("head -c 250M /dev/zero > /dev/shm/ballast")
    vm.opened.callback(login.run, "rm /dev/shm/ballast")
    (switch,) = [path for name in ("memory.swappiness", "memory.swap.max") for path in vm.cgroup().glob(name)]
    vm.opened.callback(switch.write_text, switch.read_text())
    checked = threading.Event()

    def on_step(progress):
        if progress.step == "sink":
            switch.write_text("0")
            checked.set()

    with pytest.raises(RolledBack, match="would not go into swap; add swap"):
        vm.api.park(vm.name, progress=on_step)
    assert checked.is_set()
    assert login.run("echo unharmed") == "unharmed"


@pytest.mark.long
def test_a_guest_without_a_balloon_driver_parks_all_the_same(vm):
    login = vm.login(*PATIENT)
    login.run("python3 -c 'b\"x\" * (400 << 20)'; modprobe -r virtio_balloon")
    vm.opened.callback(login.run, "modprobe virtio_balloon")
    vm.park()
    assert "does not respond" in vm.events("no_balloon")[0]
    assert login.run("echo unharmed") == "unharmed"


@pytest.mark.long
def test_no_park_starts_while_a_filesystem_is_frozen(vm):
    login = vm.login(*PATIENT)
    login.run("fsfreeze --freeze /")
    try:
        with pytest.raises(Refused, match="frozen"):
            vm.park(strategy="ram")
    finally:
        login.run("fsfreeze --unfreeze /")
    vm.park(strategy="ram")
