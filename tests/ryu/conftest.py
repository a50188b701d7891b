"""A private Open vSwitch with dummy ports, in a network namespace of its own, whose controller is ryu-manager."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from seamless.linux.programs import run
from seamless.network.open_vswitch import OpenVswitchDiversion
from seamless.protocol.nic import Nic
from tests.driving import eventually
from tests.ryu.manager import RyuManager

NIC = Nic("52:54:00:00:00:01", "vnet0", "br0", open_vswitch=True)


class PrivateSwitch:
    def __init__(self, folder, opened):
        self.folder, self._opened = folder, opened
        self._settings = [f"OVS_{name}DIR={folder}" for name in ("RUN", "LOG", "DB", "SYSCONF")]
        run("ovsdb-tool", "create", f"{folder}/switch.db")
        database = self._start(
            "unshare", "--net", "ovsdb-server", f"{folder}/switch.db", f"--remote=punix:{folder}/db.sock"
        )
        eventually((folder / "db.sock").exists)
        self.inside = ["nsenter", f"--target={database.pid}", "--net"]
        run(*self.inside, "ip", "link", "set", "lo", "up")
        self.start()
        self.vsctl("add-br", "br0", "--", "set", "bridge", "br0", "datapath_type=dummy", "fail_mode=secure")
        for port in (NIC.tap, "client"):
            self.vsctl("add-port", "br0", port)

    def _start(self, *command):
        process = subprocess.Popen(["env", *self._settings, *command, "-vconsole:warn", "-vsyslog:off"])
        self._opened.callback(process.wait, 10)
        self._opened.callback(process.kill)
        return process

    def start(self):
        command = ("ovs-vswitchd", f"unix:{self.folder}/db.sock", "--disable-system", "--enable-dummy=override")
        self.process = self._start(*self.inside, *command, f"--unixctl={self.folder}/switch.ctl")

    def kill(self):
        self.process.kill()
        self.process.wait(10)

    def vsctl(self, *arguments):
        return run("ovs-vsctl", f"--db=unix:{self.folder}/db.sock", "--timeout=20", *arguments).strip()

    def appctl(self, *arguments):
        return run("ovs-appctl", f"--target={self.folder}/switch.ctl", *arguments)

    def ofctl(self, command, *arguments):
        """Nothing while the switch is down."""
        words = ["ovs-ofctl", "-OOpenFlow13", command, f"unix:{self.folder}/br0.mgmt", *arguments]
        return subprocess.run(words, capture_output=True, text=True, timeout=20).stdout

    def marks(self):
        """Whether the VM's frames are captured, and whether its port is muted."""
        return "0x5ea31e55" in self.ofctl("dump-flows"), "NO_FWD" in self.ofctl("show")

    def await_neighbour(self):
        eventually(lambda: "cookie=0xabc" in self.ofctl("dump-flows"))


@pytest.fixture
def switch():
    if os.geteuid():
        pytest.fail("these tests need root, for a network namespace")
    with contextlib.ExitStack() as opened:
        # pytest's own folders have names too long for a socket.
        yield PrivateSwitch(Path(opened.enter_context(tempfile.TemporaryDirectory(prefix="ryu-"))), opened)


@pytest.fixture
def ryu(switch):
    manager = RyuManager(switch.folder, switch.inside, "tests.ryu.neighbour")
    try:
        manager.start()
        switch.vsctl(
            "set-controller", "br0", "tcp:127.0.0.1:6653", "--", "set", "controller", "br0", "max_backoff=1000"
        )
        switch.await_neighbour()
        yield manager
    finally:
        manager.kill()
    assert "Traceback" not in manager.log()


@pytest.fixture
def make_diversion(switch):
    with contextlib.ExitStack() as opened:

        def make(app_socket):
            return opened.enter_context(
                contextlib.closing(OpenVswitchDiversion(NIC, "uuid", switch.folder, app_socket))
            )

        yield make


@pytest.fixture
def diversion(make_diversion, ryu):
    return make_diversion(ryu.socket)
