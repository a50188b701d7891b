"""What shows that a guest's memory is whole, and where QEMU has it."""

from seamless.hypervisor.ram_file import ram_area
from seamless.lab import layout
from tests.driving import eventually
from tests.vm.real_vm import PATIENT


class Witness:
    """A login, and random data in the guest's RAM."""

    def __init__(self, vm, mib=32):
        self.login = vm.login(*PATIENT)
        self.login.run(f"head -c {mib}M /dev/urandom > /dev/shm/witness")
        self._seen = self._look()

    def _look(self):
        return self.login.run("echo $$ $(cksum < /dev/shm/witness)")

    def is_whole(self):
        return self._look() == self._seen


def mapping(vm):
    return ram_area(vm.qemu(), vm.status().memory_bytes)


def park_on_disk(vm):
    before = len(vm.events("laid_out"))
    vm.park(strategy="disk")
    eventually(lambda: len(vm.events("laid_out")) > before, 120, lambda: vm.events("not_laid_out"))


def settle(vm):
    eventually(vm.answers, 60)
    with vm.api.keep_awake(vm.name):
        assert vm.events("connections_lost") == []


def arm(point, action):
    (layout.FAULTS / point).write_text(str(action))
