"""A Debian 13 user space in namespaces, standing in for a VM on the lab's bridge."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from seamless.hypervisor.machine import Hardware
from seamless.install.agent_bundle import build_agent
from seamless.lab import images, layout, network
from seamless.linux import cgroups
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.protocol import codec
from seamless.protocol.nic import Nic
from tests.driving import DrivenVm, eventually
from tests.process.daemon import GUESTS, NEWS, Namespace


class StandIn(DrivenVm):
    def __init__(self, station, lower, bridge_kind, bridge, api):
        self.folder = GUESTS / station.name
        self.namespace = layout.netns_name(station.name)
        self._bridge_kind, self._bridge = bridge_kind, bridge
        self._ports = []
        self._nics = []
        self._uuid = str(uuid.uuid4())
        roots = cgroups.hierarchies()
        self.freezer = roots[cgroups.UNIFIED] / layout.CGROUP / station.name
        self._cgroups = {self.freezer, roots.get("memory", roots[cgroups.UNIFIED]) / layout.CGROUP / station.name}
        for cgroup in self._cgroups:
            cgroup.mkdir()
        (self.folder / "shared").mkdir(parents=True)
        (self.folder / "shared/agent").write_bytes(build_agent())
        run("ip", "netns", "add", self.namespace)
        run("ip", "-n", self.namespace, "link", "set", "lo", "up")

        command = [
            *self._in_cgroups(),
            *("nsenter", f"--net={layout.netns_path(self.namespace)}"),
            *("setpriv", "--bounding-set=-sys_time,-sys_boot,-sys_module"),
            *("unshare", "--mount", "--pid", "--ipc", "--uts", "--cgroup", "--fork", "--kill-child"),
            *(sys.executable, "-m", "tests.process.guest_init", self._uuid, self.folder, lower),
        ]
        with (self.folder / "shared/agent.log").open("ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        eventually((self.folder / "shared/channel.sock").exists)
        self.pid = int(Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text())
        self.root = Path(f"/proc/{self.pid}/root")
        images.write_files(self.root, images.ssh_files())
        self.add_nic(station, "eth0")
        super().__init__(station, api)

    def add_nic(self, station, device):
        self._ports.append(network.plug_in(station, self.namespace, self._bridge_kind, device, self._bridge))
        self._nics.append(Nic(station.mac, self._ports[-1], self._bridge, self._bridge_kind == "ovs"))
        self._describe(str(self.folder / "shared/channel.sock"))

    def lose_channel(self):
        """Its agent runs on, but the daemon knows of none."""
        self._describe("")

    def _describe(self, channel):
        hardware = Hardware(self._uuid, self.pid, 1 << 30, tuple(self._nics), channel, has_balloon=False)
        facts = {"freezer": str(self.freezer), "hardware": codec.to_plain(hardware)}
        (self.folder / "facts.new").write_text(json.dumps(facts))
        (self.folder / "facts.new").rename(self.folder / "facts.json")
        self._tell_daemon()

    def _tell_daemon(self):
        NEWS.touch()
        wait_until(lambda: not NEWS.exists(), 2)  # It may not be running.

    @property
    def port(self):
        return self._ports[0]

    def _in_cgroups(self):
        joins = "".join(f"echo 0 > {cgroup}/cgroup.procs && " for cgroup in self._cgroups)
        return ["sh", "-c", joins + 'exec "$@"', "sh"]

    def run(self, script, timeout=60):
        inside = ("nsenter", f"--target={self.pid}", "--all", "env", "-i", "PATH=/usr/sbin:/usr/bin", "sh", "-ec")
        return run(*self._in_cgroups(), *inside, script, timeout=timeout).strip()

    def start(self, command, port, protocol="tcp"):
        """Start a server, and wait until it has the port."""
        self.run(f"setsid {command} </dev/null >>/run/host/servers.log 2>&1 &")
        listing = f"ss -Hln --{protocol} sport = :{port}"
        eventually(lambda: self.run(listing), 90, lambda: (self.folder / "shared/servers.log").read_text())

    def start_sshd(self, options=""):
        self.run("chmod 600 /etc/ssh/*_key")
        self.start(f"/usr/sbin/sshd -D {options}", 22)

    def start_gateway(self, *arguments, port=7000, protocol="tcp"):
        """One of the small servers in gateways/."""
        self.start(f"python3 /gateways/{' '.join(map(str, arguments))}", port, protocol)

    def is_paused(self):
        return Namespace(self.name).state() != "running"

    def frozen_cgroups(self):
        """Unlike `rglob`, `walk` passes over one that the agent removes meanwhile."""
        return [name for _, names, _ in os.walk(self.freezer) for name in names if name.startswith("seamless-")]

    def destroy(self):
        os.kill(self.pid, signal.SIGKILL)
        (self.freezer / "cgroup.freeze").write_text("0")
        self._process.wait(30)
        (self.folder / "facts.json").unlink()
        self._tell_daemon()
        for port in self._ports:
            if self._bridge_kind == "ovs":
                network.ovs_vsctl("del-port", port)
            run("ip", "-n", layout.HOST_NETNS, "link", "delete", port)
        run("ip", "netns", "delete", self.namespace)
        shutil.rmtree(self.folder)
        eventually(self._remove_cgroups)

    def _remove_cgroups(self):
        for cgroup in self._cgroups:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        return not any(cgroup.exists() for cgroup in self._cgroups)
