"""Diversion on Open vSwitch, through the OpenFlow app.

The outer tap is a port with the VM's VLANs and isolation, and the switch is taught that the VM's address is on it.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ryu_apps import rules
from ryu_apps.channel import ChannelError
from ryu_apps.switch import SwitchError
from seamless.linux.programs import ProgramFailed, run
from seamless.network import flow_cache
from seamless.network.diversion import Diversion
from seamless.network.frames import announcement
from seamless.network.openflow import OpenFlowApp, shared_app
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.nic import Nic

_PORT_SETTINGS = ("tag", "trunks", "cvlans", "vlan_mode", "protected")
_RESERVED_VLAN = 4095  # No frame is in it, so nothing is flooded to the inner tap.


class OpenVswitchDiversion(Diversion):
    def __init__(self, nic: Nic, vm_uuid: str, run_dir: Path, app_socket: Path | None = None) -> None:
        """With `app_socket`, the app is the one that listens there under ryu-manager."""
        super().__init__(nic, vm_uuid)
        self._run_dir = run_dir
        self._database = f"--db=unix:{run_dir}/db.sock"
        self._bridge = f"{run_dir}/{nic.bridge}.mgmt"
        self._openflow = shared_app(app_socket)

    def _vsctl(self, *arguments: str) -> list[str]:
        return run("ovs-vsctl", self._database, "--timeout=10", *arguments).splitlines()

    @contextlib.contextmanager
    def _app(self, failure: type[SeamlessError] = SeamlessError) -> Iterator[OpenFlowApp]:
        try:
            yield self._openflow
        except ChannelError as error:
            raise failure(f"{error}; run ryu-manager with ryu_apps.app, or unset [daemon] openflow_socket") from error
        except (SwitchError, ProgramFailed) as error:
            raise failure(f"Open vSwitch's bridge {self.nic.bridge} failed: {error}") from error

    def _port_number(self, name: str) -> int:
        """0 if the switch has no such port."""
        found = "".join(self._vsctl("--if-exists", "get", "interface", name, "ofport"))
        return int(found) if found.isdigit() else 0

    def _ports(self) -> rules.Diversion:
        vm, outer, inner = map(self._port_number, (self.nic.tap, self.outer_name, self.inner_name))
        return rules.Diversion(vm if self.has_tap() else 0, outer, inner, announcement(self.nic.mac))

    def check(self, tap_will_vanish: bool) -> None:
        with self._app(Refused) as app:
            port = self._port_number(self.nic.tap)
            obstacle = app.obstacle(self._bridge, port) if port else f"it has no port {self.nic.tap}"
        if obstacle:
            raise Refused(f"its traffic cannot be diverted on the bridge {self.nic.bridge}: {obstacle}")

    def divert(self) -> None:
        with self._app() as app:
            values = self._vsctl("--if-exists", "get", "port", self.nic.tap, *_PORT_SETTINGS)
            if not values or not self.has_tap():  # If the VM is on disk, the ports are still in place.
                return
            self._add_ports(values)
            ports = self._ports()
            # Frames for a muted port are lost, so first none may go there. The old flows can undo the first lesson.
            for _ in range(2):
                app.steer(self._bridge, ports)
                self._settle(ports)
            app.divert(self._bridge, self.outer_name, ports)

    def _settle(self, ports: rules.Diversion) -> None:
        if ports.inner_port:
            flow_cache.settle(self._run_dir, lambda: self._openflow.stir(self._bridge, ports))

    def outlive_tap(self, proceed: Callable[[], None]) -> None:
        with self._app() as app:  # The port's number may be given to another VM.
            ports = self._ports()
            # Without its flow, the counts of the VM's last frames would teach the switch the VM's own, muted port.
            self._settle(ports)
            app.forget(self._bridge, self.outer_name, ports)

    def rejoin(self) -> bool:
        """Its database has kept the ports with their VLANs, but it takes up new taps only as new ports."""
        with contextlib.suppress(ProgramFailed):
            if values := self._vsctl("--if-exists", "get", "port", self.outer_name, *_PORT_SETTINGS):
                self._remove_ports()
                self._add_ports(values)
                return bool(self._port_number(self.outer_name))
        return False

    def _add_ports(self, values: list[str]) -> None:
        add = ("--", "--may-exist", "add-port", self.nic.bridge)
        settings = (f"{name}={value}" for name, value in zip(_PORT_SETTINGS, values, strict=True))
        self._vsctl(*add, self.outer_name, *settings, *add, self.inner_name, f"tag={_RESERVED_VLAN}")

    def _remove_ports(self, *options: str) -> None:
        remove = ("--", "--if-exists", "del-port")
        self._vsctl(*options, *remove, self.outer_name, *remove, self.inner_name)

    def release(self) -> None:
        with self._app() as app:
            ports = self._ports()
            app.release(self._bridge, self.outer_name, ports)
            self._settle(ports)

    def confirm_release(self) -> None:
        with self._app() as app:  # A frame that the gate passed on has taught the switch the old way, or is about to.
            ports = self._ports()
            self._settle(ports)
            app.release(self._bridge, self.outer_name, ports)
            self._settle(ports)

    def close(self) -> None:
        self._openflow.abandon(self._bridge, self.outer_name)
        try:
            self._remove_ports("--no-wait")
        finally:
            super().close()
