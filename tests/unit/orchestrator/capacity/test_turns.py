"""How wakes that come together share the CPUs."""

import queue
import threading

import pytest

from seamless.linux import cgroups
from seamless.linux.waiting import wait_until
from seamless.orchestrator.capacity import turns
from seamless.orchestrator.capacity.turns import Turns
from seamless.swap_suspend.cpu_weight import CpuWeight

LONG_SECONDS = 600


class Line:
    def __init__(self, monkeypatch, turn_seconds=LONG_SECONDS, most_wait_seconds=LONG_SECONDS):
        monkeypatch.setattr(turns, "_TURN_SECONDS", turn_seconds)
        monkeypatch.setattr(turns, "_MOST_WAIT_SECONDS", most_wait_seconds)
        self.turns, self.served = Turns(2), queue.SimpleQueue()

    def join(self, name):
        threading.Thread(target=lambda: (self.turns.take(name), self.served.put(name)), daemon=True).start()


def test_as_many_wake_as_there_are_cpus_and_the_rest_follow_in_order(monkeypatch):
    line = Line(monkeypatch)
    line.turns.take("a")
    line.turns.take("b")
    for count, name in enumerate("cde", 1):
        line.join(name)
        assert wait_until(lambda count=count: len(line.turns._line) == count, 60)
    for ended, following in ("bc", "cd", "ae"):
        line.turns.end("one that has no turn")
        with pytest.raises(queue.Empty):
            line.served.get(timeout=0.05)
        line.turns.end(ended)
        assert line.served.get(timeout=60) == following


@pytest.mark.parametrize("limit", ["turn_seconds", "most_wait_seconds"])
def test_wakes_that_never_end_hold_nobody_up_for_good(monkeypatch, limit):
    line = Line(monkeypatch, **{limit: 0.01})
    for name in "abcdefg":
        line.join(name)
    assert sorted(line.served.get(timeout=60) for _ in range(7)) == list("abcdefg")


def weigh(tmp_path, monkeypatch, controller, vm, name, usual):
    emulator = tmp_path / vm / "libvirt/emulator"
    emulator.mkdir(parents=True)
    for cgroup in (emulator, emulator.parent, tmp_path / vm, tmp_path):
        (cgroup / name).write_text(f"{usual}\n")
    monkeypatch.setattr(cgroups, "cgroups_of", lambda _: {controller: emulator})
    return CpuWeight.of(1), tmp_path / vm / name


@pytest.mark.parametrize(
    ("layout", "usual", "favoured"),
    [
        ((cgroups.UNIFIED, r"machine-qemu\x2d1\x2dweb.scope", "cpu.weight"), 100, 10_000),
        ((cgroups.UNIFIED, r"machine-qemu\x2d1\x2dweb.scope", "cpu.weight"), 500, 10_000),
        (("cpu", "qemu-1-web.libvirt-qemu", "cpu.shares"), 2, 200),
    ],
)
def test_the_weight_of_the_whole_vm_is_raised_and_put_back(tmp_path, monkeypatch, layout, usual, favoured):
    weight, file = weigh(tmp_path, monkeypatch, *layout, usual)
    for change, expected in [(weight.favour, favoured)] * 2 + [(weight.restore, usual)] * 2:
        change()
        assert int(file.read_text()) == expected


def test_a_weight_that_the_operator_has_changed_stays(tmp_path, monkeypatch):
    weight, file = weigh(tmp_path, monkeypatch, "cpu", "qemu-1-web.libvirt-qemu", "cpu.shares", 1024)
    file.write_text("512")
    weight.favour()
    weight.restore()
    assert file.read_text() == "512"


def test_a_cgroup_that_is_not_the_vms_own_is_not_weighed(tmp_path, monkeypatch):
    assert weigh(tmp_path, monkeypatch, "cpu", "libvirtd.service", "cpu.shares", 1024)[0] is None
