"""A park on a host or a guest that lacks something."""

import io
import json
import threading
import zipfile
from pathlib import Path

import pytest

import seamless
from seamless.client import Refused, RolledBack
from seamless.lab import layout
from seamless.linux.programs import run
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
@pytest.mark.alone
def test_swap_that_runs_out_in_the_middle_of_a_park_undoes_it(vm):
    """Cgroup v1 cannot deny swap to one VM, so there the lab's file is switched off, and must be the only swap."""
    login = vm.login(*PATIENT)
    login.run("head -c 250M /dev/zero > /dev/shm/ballast")
    vm.opened.callback(login.run, "rm /dev/shm/ballast")
    checked = threading.Event()

    def on_step(progress):
        if progress.step != "sink":
            return
        if (limit := vm.cgroup() / "memory.swap.max").exists():
            vm.opened.callback(limit.write_text, limit.read_text())
            limit.write_text("0")
        else:
            run("swapoff", layout.SWAP_FILE)
            vm.opened.callback(run, "swapon", layout.SWAP_FILE)
            assert not run("swapon", "--show"), "the machine has other swap"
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
