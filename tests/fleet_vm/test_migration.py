"""VMs that change hosts. Each test brings the VM back to host1."""

import pytest

from seamless.linux.programs import ProgramFailed
from tests.driving import eventually
from tests.fleet_vm.hosts import HOST1, HOST2, HOST3, api
from tests.vm.real_vm import PATIENT, seamless, short_of_memory, virsh

WHO = "echo $$ $KEPT $(tty)"


def runs_on():
    return [host for host in (HOST1, HOST2, HOST3) if "vm1" in virsh("list", "--name", "--all", host=host)]


def migrate(source, target, *options):
    uris = (f"qemu+ssh://root@{target.name}/system", f"tcp://{target.address}")
    virsh("migrate", "--live", "--p2p", "--persistent", "--undefinesource", *options, "vm1", *uris, host=source)


def test_a_wake_on_a_full_host_ends_on_another_host_and_a_drain_brings_it_back(vm):
    vm.policy(max_park="9h")
    login = vm.login(*PATIENT)
    shell = login.run(f"KEPT=yes; {WHO}")
    assert seamless("drain", "host3").returncode == 0
    vm.park(strategy="swap")  # A wake from RAM brings no memory back.
    with short_of_memory(HOST1):
        assert login.run(WHO) == shell
        eventually(lambda: runs_on() == [HOST2], 180, lambda: list(api(HOST1).events()))
    assert login.run(WHO) == shell
    assert api(HOST2).policy("vm1").overrides["max_park"] == "9h"
    assert api(HOST2).park("vm1").state == "parked"

    eventually(lambda: all(host.room_bytes > 0 for host in api(HOST3).fleet().hosts))
    drained = seamless("drain", "host2", host=HOST3)
    assert (drained.returncode, runs_on()) == (0, [HOST1]), drained.stderr
    assert login.run(WHO) == shell
    assert [seamless("drain", host, "--undo").returncode for host in ("host2", "host3")] == [0, 0]


@pytest.mark.long
def test_virsh_migrate_of_a_parked_vm_is_called_off_and_then_works(vm):
    login = vm.login(*PATIENT)
    shell = login.run(f"KEPT=yes; {WHO}")
    vm.park()
    vm.stays_parked(3)
    with pytest.raises(ProgramFailed):
        migrate(HOST1, HOST2)
    assert vm.woke() == "somebody began to migrate it"
    assert "migrate it again" in vm.events("migration_called_off")[0]
    assert login.run(WHO) == shell
    for source, target in ((HOST1, HOST2), (HOST2, HOST1)):
        migrate(source, target)
        assert (runs_on(), login.run(WHO)) == ([target], shell)
