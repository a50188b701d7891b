"""The squeeze of a running VM, against a cgroup that reads its working set back at once."""

import os
from types import SimpleNamespace

import pytest

from seamless.swap_suspend import pages, squeeze
from seamless.swap_suspend.squeeze import Squeezer

MIB = 1 << 20


class Vm:
    def __init__(self, monkeypatch):
        self.size, self.working_set, self.now, self.cpu_seconds = 1000 * MIB, 100 * MIB, 0, 0
        self.steps, self.read_back, self.room = 0, [], True
        monkeypatch.setattr(squeeze, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(squeeze.procfs, "cpu_seconds", lambda _: self.cpu_seconds)
        monkeypatch.setattr(squeeze.procfs, "swapped_bytes", lambda _: 1000 * MIB - self.size)
        monkeypatch.setattr(pages, "read_all_back", self.read_back.append)
        self.squeezer = Squeezer(self, os.getpid(), 52 * MIB)
        self.squeezer.squeeze(lambda: None, self.run)

    def charged_bytes(self):
        return self.size

    own_bytes = charged_bytes

    def squeeze(self, target_bytes, _proceed):
        self.size, self.steps = min(self.size, target_bytes), self.steps + 1

    def run(self, seconds):
        self.now, self.size = self.now + seconds, max(self.size, self.working_set)

    def watch(self, seconds, cores=0):
        for _ in range(seconds):
            self.run(1)
            self.cpu_seconds += cores
            self.squeezer.look(lambda: None, lambda _: self.room)


@pytest.fixture
def vm(monkeypatch):
    return Vm(monkeypatch)


def test_it_stops_at_the_working_set_and_tries_less_and_less_often(vm):
    assert vm.size == 100 * MIB
    steps = vm.steps
    vm.watch(600)
    assert 3 <= vm.steps - steps <= 8
    assert vm.read_back == []


def test_it_follows_a_working_set_that_shrinks_down_to_the_floor(vm):
    vm.working_set = 0
    vm.watch(60)
    assert vm.size == 52 * MIB


def test_housekeeping_gets_what_it_touches_and_no_more(vm):
    vm.watch(2)
    vm.working_set = 280 * MIB
    vm.watch(10, cores=1)
    vm.working_set = 100 * MIB
    vm.watch(30)
    assert vm.read_back == []
    assert vm.size <= 100 * MIB


@pytest.mark.parametrize("room", [True, False])
def test_real_work_gets_all_its_memory_if_there_is_room_and_is_left_alone(vm, room):
    vm.watch(2)
    vm.room, steps = room, vm.steps
    for size in range(200, 800, 100):
        vm.working_set = size * MIB
        vm.watch(1, cores=1)
    vm.watch(600, cores=1)
    assert (len(vm.read_back), vm.steps) == (room, steps)
    vm.working_set = 100 * MIB
    vm.watch(60)
    assert vm.size <= 100 * MIB
