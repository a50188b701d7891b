"""The daemon's diversion, driving the app under real Ryu beside an operator's app."""

import signal
import stat
import time

import pytest

from ryu_apps import channel
from seamless.linux.programs import run
from seamless.protocol.errors import Refused
from tests.driving import eventually
from tests.ryu.conftest import NIC
from tests.ryu.manager import RyuManager

pytestmark = pytest.mark.long
DIVERTED, RELEASED = (True, True), (False, False)
CLIENT_MAC = "52:54:00:00:00:02"


def way(switch, port, source, destination):
    """The ports to which the switch would send a frame."""
    trace = switch.appctl("ofproto/trace", "--names", "br0", f"in_port={port},dl_src={source},dl_dst={destination}")
    return trace.rpartition("Datapath actions: ")[2].split()[0].split(",")


def assert_diverted(switch, diversion):
    eventually(lambda: switch.marks() == DIVERTED, 10)
    assert way(switch, "client", CLIENT_MAC, NIC.mac) == [diversion.outer_name]
    assert way(switch, NIC.tap, NIC.mac, CLIENT_MAC) == [diversion.inner_name]


def assert_released(switch):
    assert switch.marks() == RELEASED
    assert way(switch, "client", CLIENT_MAC, NIC.mac) == [NIC.tap]
    assert "client" in way(switch, NIC.tap, NIC.mac, CLIENT_MAC)


def test_ryu_diverts_and_releases_unseen_by_its_other_app(switch, ryu, diversion):
    def settings():
        return switch.vsctl(
            "get", "bridge", "br0", "controller", "fail_mode", "protocols", "--", "get-controller", "br0"
        )

    before = settings()
    assert stat.S_IMODE(ryu.socket.stat().st_mode) == 0o600
    diversion.check(tap_will_vanish=False)
    diversion.divert()
    assert_diverted(switch, diversion)
    diversion.outlive_tap(lambda: None)
    assert switch.marks() == (False, True)
    diversion.follow(NIC)
    assert_diverted(switch, diversion)
    diversion.release()
    assert_released(switch)
    assert ryu.actions() == ["check", "divert", "forget", "divert", "release"]
    assert [line for line in ryu.log().splitlines() if "neighbour saw" in line] == ["neighbour saw a switch"]
    assert settings() == before


def test_ryu_names_what_stands_in_the_way(switch, diversion):
    switch.ofctl("add-flow", f"in_port={NIC.tap},actions=drop")
    with pytest.raises(Refused, match="its flows name the VM's port"):
        diversion.check(tap_will_vanish=False)
    for protocols in ("OpenFlow10", "OpenFlow10,OpenFlow14"):
        switch.vsctl("set", "bridge", "br0", f"protocols={protocols}")
        with pytest.raises(Refused, match="add OpenFlow13 to its protocols"):
            diversion.check(tap_will_vanish=False)


def test_a_diversion_is_put_back_after_a_restart_of_the_switch(switch, ryu, diversion):
    diversion.divert()
    switch.kill()
    switch.start()
    switch.await_neighbour()
    assert_diverted(switch, diversion)
    assert ryu.actions().count("divert") > 1


def test_a_diversion_is_put_back_when_a_restarted_ryu_clears_the_flows(switch, ryu, diversion):
    diversion.divert()
    ryu.kill()
    ryu.start()
    eventually(lambda: "divert" in ryu.actions(), 20, ryu.log)
    assert_diverted(switch, diversion)
    diversion.release()
    assert ryu.actions()[-1] == "release"


def test_without_ryu_a_park_is_refused_but_a_diversion_is_kept_and_released(switch, ryu, diversion):
    diversion.divert()
    ryu.kill()
    with pytest.raises(Refused, match=r"openflow\.sock cannot be reached: Connection refused; run ryu-manager"):
        diversion.check(tap_will_vanish=False)
    switch.kill()
    switch.start()
    eventually(lambda: switch.marks() == DIVERTED)
    switch.ofctl("add-flow", "priority=1,actions=normal")
    assert_diverted(switch, diversion)
    diversion.release()
    assert_released(switch)
    ryu.start()
    switch.await_neighbour()
    diversion.check(tap_will_vanish=False)
    diversion.divert()
    assert ryu.actions()[:2] == ["check", "divert"]


def test_a_stalled_ryu_cannot_divert_a_vm_that_has_been_released(switch, ryu, diversion, monkeypatch):
    monkeypatch.setattr(channel, "ANSWER_SECONDS", 0.5)
    ryu.process.send_signal(signal.SIGSTOP)
    diversion.divert()
    assert_diverted(switch, diversion)
    diversion.release()
    ryu.process.send_signal(signal.SIGCONT)
    monkeypatch.undo()
    diversion.check(tap_will_vanish=False)
    time.sleep(1.5)
    assert_released(switch)
    assert ryu.actions() == ["check"]


def test_a_socket_that_cannot_be_made_leaves_the_other_app_running(switch, ryu):
    ryu.kill()
    ryu.socket.unlink()
    ryu.socket.write_text("the operator's")
    ryu.start(expect="it exists and is not a socket")
    eventually(lambda: "neighbour saw a switch" in ryu.log())
    assert ryu.socket.read_text() == "the operator's"


def test_the_app_alone_opens_no_port_and_removes_its_socket(switch, make_diversion):
    switch.ofctl("add-flow", "actions=normal")
    alone = RyuManager(switch.folder, ["env", "--default-signal=INT", *switch.inside])
    try:
        alone.start()
        make_diversion(alone.socket).check(tap_will_vanish=False)
        assert alone.actions() == ["check"]
        assert not run(*switch.inside, "ss", "-Hltn")
        alone.process.send_signal(signal.SIGINT)
        assert alone.process.wait(10) == 0
        assert not alone.socket.exists()
    finally:
        alone.kill()


def test_the_embedded_app_does_the_same(switch, ryu, make_diversion):
    diversion = make_diversion(None)
    diversion.check(tap_will_vanish=False)
    diversion.divert()
    assert_diverted(switch, diversion)
    switch.kill()
    switch.start()
    switch.await_neighbour()
    assert_diverted(switch, diversion)
    diversion.release()
    time.sleep(1.5)
    assert_released(switch)
    assert not ryu.actions()
