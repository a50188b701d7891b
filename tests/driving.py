"""Drive a VM, or its stand-in, as its users and clients would."""

import contextlib
import os
import signal
import socket
import time

from seamless.lab import layout, network
from seamless.lab.clients import Login, client_socket, http_get
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError


def eventually(condition, seconds=30, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {explain()}"
        time.sleep(0.05)
    return result


def on_client(*command, timeout=60, **options):
    return run(*network.on_client(), *command, timeout=timeout, **options)


@contextlib.contextmanager
def supervisor_stopped():
    """So that a service of the lab's stays dead."""
    supervisor = int(layout.SUPERVISOR_PID.read_text())
    os.kill(supervisor, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(supervisor, signal.SIGCONT)


def client_counter(name):
    """One of the client host's TCP counters, such as TCPSynRetrans."""
    lines = on_client("cat", "/proc/net/netstat", "/proc/net/snmp").splitlines()
    pairs = (
        zip(names.split(), values.split(), strict=True) for names, values in zip(lines[::2], lines[1::2], strict=True)
    )
    return int(next(value for pair in pairs for each, value in pair if each == name))


def read_until(link, end=b"\n"):
    data = b""
    while not data.endswith(end):
        part = link.recv(1)
        assert part, f"the connection ended after {data!r}"
        data += part
    return data


def read_exactly(link, count):
    data = bytearray()
    while len(data) < count:
        part = link.recv(count - len(data))
        assert part, f"the connection ended after {len(data)} bytes"
        data += part
    return bytes(data)


def ask(link, line):
    link.sendall(line.encode() + b"\n")
    return read_until(link).decode().strip()


def says(vm, words):
    eventually(lambda: words in vm.api.why(vm.name).reason, 30, lambda: vm.api.why(vm.name))


def probe_often(link):
    """Have the client's kernel send keep-alive probes, and give the connection up if two go unanswered."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 1), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 2)):
        link.setsockopt(socket.IPPROTO_TCP, option, value)


class DrivenVm:
    def __init__(self, station, api):
        self.station, self.name, self.api = station, station.name, api
        self.opened = contextlib.ExitStack()
        self._wakes = 0
        self._since = time.time()

    def status(self):
        return self.api.status(self.name)

    def answers(self):
        """Whether its daemon does."""
        with contextlib.suppress(SeamlessError):
            return bool(self.status())

    def park(self, **options):
        status = self.api.park(self.name, **options)
        assert status.state == "parked", status
        self._wakes = status.wakes
        return status

    def wake(self):
        assert self.api.wake(self.name).state == "running"

    def policy(self, **changes):
        self.api.policy(self.name, changes)
        self.opened.callback(lambda: self.api.policy(self.name, dict.fromkeys(changes)))

    def gateway(self, name):
        found = [each for each in self.status().gateways if each.name.startswith(name)]
        assert found, self.status().gateways
        return found[0]

    def events(self, kind):
        return [each.message for each in self.api.events(self.name) if each.kind == kind and each.at >= self._since]

    def stays_parked(self, seconds=0):
        time.sleep(seconds)
        is_paused = wait_until(self.is_paused, 10, 0.05)  # It may be in a brief run, as for a neighbour's ARP.
        status = self.status()
        assert (status.state, status.wakes, is_paused) == ("parked", self._wakes, True), status.last_wake

    def woke(self):
        """The cause of the one wake since the last park."""
        eventually(lambda: self.status().state == "running")
        status = self.status()
        assert status.wakes == self._wakes + 1
        return status.last_wake.cause

    def connect(self, port, address=None, kind=socket.SOCK_STREAM, prepare=None, **options):
        address = address or self.station.ipv4
        link = self.opened.enter_context(client_socket(address, kind, **options))
        if prepare:
            prepare(link)
        try:
            link.connect((address, port))
        except OSError:
            link.close()  # It would go on sending SYNs.
            raise
        return link

    def login(self, *options, user="root"):
        return self.opened.enter_context(contextlib.closing(Login(f"{user}@{self.name}", *options)))

    def get(self, path="/", port=80):
        """The whole reply to an HTTP request on a new connection."""
        return http_get(self.station.ipv4, path, port).reply


def many_logins_stay_parked(vm):
    logins = [vm.login("-oServerAliveInterval=5", "-oServerAliveCountMax=12") for _ in range(100)]
    shells = [login.run("echo $$") for login in logins]
    modes = [each.mode for each in vm.park().gateways if each.name == "sshd-session"]
    assert modes == ["copy"] * 100
    vm.stays_parked(20)
    assert [login.run("echo $$") for login in logins] == shells
    with vm.api.keep_awake(vm.name):  # The next test needs a guest that has finished with them.
        for login in logins:
            login.type("exit\n")
            login.process.wait(120)
