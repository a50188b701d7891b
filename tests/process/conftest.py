"""The process tier: the real daemon, agent, CRIU, sink and switch, with a namespace standing in for the VM.

It runs on Open vSwitch. `--network bridge` runs the same tests on a Linux bridge.
"""

import itertools

import pytest

from seamless.lab import layout
from seamless.lab.bring_up import bring_up
from seamless.lab.take_down import take_down
from tests.browser import browser, installed, log_in  # noqa: F401
from tests.leaks import assert_nothing_left
from tests.process.host import DaemonHost
from tests.process.rootfs import stand_in_root
from tests.process.stand_in import StandIn

_stations = itertools.cycle(layout.VMS)


@pytest.fixture(scope="package")
def host(bridge_kind):
    stand_in_root()
    bring_up(0, 0, (), bridge_kind, print)
    try:
        host = DaemonHost()
        yield host
        host.stop()
    finally:
        take_down()


@pytest.fixture(scope="package")
def api_socket(host):
    return host.socket


@pytest.fixture
def make_vm(host, bridge_kind):
    made, log_start = [], host.log.stat().st_size

    def make(kind=bridge_kind, bridge=layout.BRIDGE, station=None):
        made.append(StandIn(station or next(_stations), stand_in_root(), kind, bridge, host.api))
        return made[-1]

    make.destroy = lambda vm: made.pop(made.index(vm)).destroy()
    yield make
    log = host.log.read_bytes()[log_start:].decode()
    print(log, *(path.read_text() for vm in made for path in (vm.folder / "shared").glob("*.log")))
    try:
        host.disarm()
        if host.process.poll() is not None:
            host.start()
        for vm in made:
            vm.opened.close()
            vm.wake()
        assert_nothing_left(bridge_kind, lambda: [cgroup for vm in made for cgroup in vm.frozen_cgroups()])
        assert "Traceback" not in log
    finally:
        for vm in made:
            vm.destroy()


@pytest.fixture
def vm(make_vm):
    return make_vm()
