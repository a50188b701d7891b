"""What the watch for idleness keeps between samples."""

from types import SimpleNamespace

from seamless.orchestrator.vms.idle_host import DaemonAsIdleHost


def test_a_vm_is_described_again_only_after_libvirt_reports_a_change():
    taps = ["vnet0"]
    machine = SimpleNamespace(hardware=lambda: SimpleNamespace(nics=[SimpleNamespace(tap=tap) for tap in taps]))
    host = DaemonAsIdleHost(SimpleNamespace(lifecycle=lambda _: SimpleNamespace(vm=SimpleNamespace(machine=machine))))
    assert host.taps("web") == ("vnet0",)
    taps.append("vnet1")
    host.note_change("another")
    assert host.taps("web") == ("vnet0",)
    host.note_change("web")
    assert host.taps("web") == ("vnet0", "vnet1")
