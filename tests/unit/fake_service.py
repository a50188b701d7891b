"""A daemon without VMs behind a real API socket, for the tests of the API, the client and the command line."""

import grp
import os
import pwd
import queue
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from seamless.orchestrator.api.access import Credentials
from seamless.orchestrator.api.server import ApiServer, Limits
from seamless.protocol.api import Event, Explanation, Finding, GatewayStatus, Policy, Progress, VmStatus, WakeReport
from seamless.protocol.errors import UnknownVm
from seamless.service.workers import Workers

MIB = 1 << 20
PATIENCE_SECONDS = 30
GUEST_TEXT = "[bold]x[/oops]\x1b]0;title\x07\nforged\u202e\udc80\x9b"
GUEST_TEXT_SHOWN = r"[bold]x[/oops]\x1b]0;title\x07\nforged\u202e\udc80\x9b"

_USER = next(user for user in pwd.getpwall() if user.pw_uid not in (0, os.geteuid()))
TENANT = Credentials(_USER.pw_uid, frozenset())
TENANT_NAME = _USER.pw_name
TENANT_GROUP = "@" + grp.getgrgid(_USER.pw_gid).gr_name


class FakeService:
    def __init__(self):
        self.vms = {name: self._running(name) for name in ("vm1", "vm2")}
        self.owned_by = {"vm1": (TENANT_NAME,)}
        self.gateways = (GatewayStatus("sshd", "copy", "it has a connection", (7,), ("tcp/22",)),)
        self.overrides = {}
        self.stored = [Event(1.0, "vm1", "parked", "first"), Event(2.0, "vm2", "woke", "second")]
        self.coming = queue.Queue()
        self.during_park = lambda progress: progress(Progress("vm1", "check", "checking"))
        self.parks = []
        self.held = []
        self.reloads = 0
        self.room = 4096 * MIB
        self.parked, self.released, self.unfollowed = threading.Event(), threading.Event(), threading.Event()

    @staticmethod
    def _running(name):
        return VmStatus(name, "running", 900 * MIB, memory_bytes=1024 * MIB, shared_bytes=9 * MIB)

    def names(self):
        return list(self.vms)

    def owners(self, name, afresh):
        return self.owned_by.get(name, ())

    def status(self, name):
        if name not in self.vms:
            raise UnknownVm.named(name)
        return self.vms[name]

    def park(self, name, strategy, dry_run, progress):
        status = replace(self.status(name), gateways=self.gateways)
        self.parks.append((name, strategy, dry_run))
        if dry_run:
            return status
        self.during_park(progress)
        self.vms[name] = replace(
            status, state="parked", resident_bytes=60 * MIB, saved_bytes=964 * MIB, freed_bytes=840 * MIB
        )
        self.parked.set()
        return self.vms[name]

    def wake(self, name):
        wakes = self.status(name).wakes + 1
        self.vms[name] = replace(self._running(name), wakes=wakes, last_wake=WakeReport("asked for", 0.08))
        return self.vms[name]

    def shutdown(self, name):
        return self.status(name)

    def room_bytes(self):
        return self.room

    def why(self, name):
        status = self.status(name)
        return Explanation(name, status.state, "somebody is typing", status.last_wake)

    def policy(self, name, changes, _author=None):
        self.status(name)
        self.overrides = {key: value for key, value in {**self.overrides, **changes}.items() if value is not None}
        effective = {"strategy": "swap", "max_park": "1d", **self.overrides}
        return Policy(name, self.overrides, effective, sources={"strategy": "[defaults]"})

    def keep_awake_for(self, name, seconds, reason, author):
        self.status(name)
        self.held.append((name, seconds))

    @contextmanager
    def keep_awake(self, name, reason):
        self.status(name)
        self.held.append((name, reason))
        try:
            yield
        finally:
            self.released.set()

    def events(self, follow, of_namesakes):
        try:
            yield from self.stored
            while follow:
                try:
                    yield self.coming.get(timeout=0.02)
                except queue.Empty:
                    yield None
        finally:
            self.unfollowed.set()

    def examine(self, name):
        return [Finding("agent", "ok", f"it answers in {self.status(name).name}")]

    def reload(self):
        self.reloads += 1


@contextmanager
def serving(service, **limits):
    """Yields the socket's path. pytest's own directories can be too long for one."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "api.sock")
        server = ApiServer(service, path, Workers(), Limits(**limits))
        server.start()
        try:
            yield path
        finally:
            server.close()


def call_as(monkeypatch, credentials):
    """Only root could really connect as another user."""
    monkeypatch.setattr("seamless.orchestrator.api.server.peer_credentials", lambda _peer: credentials)
