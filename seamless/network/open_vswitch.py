"""Diversion on Open vSwitch, through the OpenFlow app.

The outer tap is a port with the VM's VLANs and isolation, and the switch is taught that the VM's address is on it.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from pathlib import Path

from ryu_apps import rules
from ryu_apps.divert import DivertApp, SwitchError, embed
from seamless.linux.programs import ProgramFailed, run
from seamless.network.diversion import Diversion
from seamless.network.frames import announcement
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.nic import Nic

_PORT_SETTINGS = ("tag", "trunks", "cvlans", "vlan_mode", "protected")
_RESERVED_VLAN = 4095  # No frame is in it, so nothing is flooded to the inner tap.
_embedding = threading.Lock()
_embed_once = functools.cache(embed)


class OpenVswitchDiversion(Diversion):
    def __init__(self, nic: Nic, vm_uuid: str, run_dir: Path) -> None:
        super().__init__(nic, vm_uuid)
        self._database = f"--db=unix:{run_dir}/db.sock"
        self._bridge = f"{run_dir}/{nic.bridge}.mgmt"

    def _vsctl(self, *arguments: str) -> list[str]:
        return run("ovs-vsctl", self._database, "--timeout=10", *arguments).splitlines()

    @contextlib.contextmanager
    def _app(self, failure: type[SeamlessError] = SeamlessError) -> Iterator[DivertApp]:
        with _embedding:
            app = _embed_once()
        try:
            yield app
        except (SwitchError, ProgramFailed) as error:
            raise failure(f"Open vSwitch's bridge {self.nic.bridge} failed: {error}") from error

    def _port_number(self, name: str) -> int:
        """0 if the switch has no such port."""
        found = "".join(self._vsctl("--if-exists", "get", "interface", name, "ofport"))
        return int(found) if found.isdigit() else 0

    def _ports(self) -> rules.Diversion:
        vm, outer, inner = map(self._port_number, (self.nic.tap, self.outer_name, self.inner_name))
        return rules.Diversion(vm, outer, inner, announcement(self.nic.mac))

    def check(self, tap_will_vanish: bool) -> None:
        with self._app(Refused) as app:
            port = self._port_number(self.nic.tap)
            obstacle = app.obstacle(self._bridge, port) if port else f"it has no port {self.nic.tap}"
        if obstacle:
            raise Refused(f"its traffic cannot be diverted on the bridge {self.nic.bridge}: {obstacle}")

    def divert(self) -> None:
        with self._app() as app:
            values = self._vsctl("--if-exists", "get", "port", self.nic.tap, *_PORT_SETTINGS)
            if not values:  # The VM is on disk, and the ports are still in place.
                return
            add = ("--", "--may-exist", "add-port", self.nic.bridge)
            settings = (f"{name}={value}" for name, value in zip(_PORT_SETTINGS, values, strict=True))
            self._vsctl(*add, self.outer_name, *settings, *add, self.inner_name, f"tag={_RESERVED_VLAN}")
            app.divert(self._bridge, self._ports())

    def outlive_tap(self) -> None:
        with self._app() as app:  # The port's number may be given to another VM.
            app.forget(self._bridge, self._ports())

    def follow(self, nic: Nic) -> None:
        self.nic = nic
        self.divert()

    def release(self) -> None:
        with self._app() as app:
            app.release(self._bridge, self._ports())

    def close(self) -> None:
        try:
            remove = ("--", "--if-exists", "del-port")
            self._vsctl("--no-wait", *remove, self.outer_name, *remove, self.inner_name)
        finally:
            super().close()
