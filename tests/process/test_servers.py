"""Debian's servers, unchanged, with stock clients. They write the table in docs/reference/compatibility.md."""

import os
import re
import socket
import ssl
import struct
import time
from pathlib import Path

import pytest

from tests.driving import eventually, read_exactly, read_until
from tests.servers import SERVERS, Ftp, park_with_and_without_a_connection

TABLE = Path(__file__).parents[2] / "docs/reference/compatibility.md"


def start(vm, name):
    server = SERVERS[name]
    vm.run(server.setup)
    vm.start(server.command, server.port)
    return server


def record(name, row):
    """With SEAMLESS_WRITE_TABLE set, put what was seen into the docs."""
    if os.environ.get("SEAMLESS_WRITE_TABLE"):
        line = f"| {name} | {' | '.join(row)} |"
        TABLE.write_text(re.sub(rf"^\| {name} \|.*$", lambda _: line, TABLE.read_text(), count=1, flags=re.MULTILINE))


def in_general(cause):
    return re.sub(r" from \S+ port \d+", "", cause)


@pytest.mark.parametrize("name", SERVERS)
def test_a_server_works_with_and_without_an_open_connection(vm, name):
    server = start(vm, name)
    first_cause, gateway, cause, sink_bytes = park_with_and_without_a_connection(vm, server)
    mode = "copy" if gateway.mode == "copy" else f"copy, then guard: {gateway.reason.split(' with no')[0]}"
    record(
        name,
        [
            f"guard: {in_general(first_cause)}",
            mode,
            f"{server.client.request}: {in_general(cause)}",
            f"{sink_bytes / 1e6:.1f}",
        ],
    )


def test_ftp_noop_is_answered_from_the_sink(vm):
    start(vm, "vsftpd")
    ftp = Ftp(vm)
    vm.park()
    assert [ftp.client.voidcmd("NOOP") for _ in range(3)] == ["200 NOOP ok."] * 3
    vm.stays_parked(1)
    ftp.use()


def test_a_websocket_ping_over_tls_is_answered_from_the_sink(vm):
    vm.run("openssl req -x509 -newkey ed25519 -nodes -subj /CN=vm -keyout /tmp/tls.pem -out /tmp/tls.pem 2>/dev/null")
    vm.start_gateway("websocket.py")
    context = ssl.create_default_context(cadata=vm.run("openssl x509 -in /tmp/tls.pem"))
    link = vm.opened.enter_context(context.wrap_socket(vm.connect(7000), server_hostname="vm"))
    link.sendall(
        b"GET / HTTP/1.1\r\nHost: vm\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    )
    assert read_until(link, b"\r\n\r\n").startswith(b"HTTP/1.1 101")

    def exchange(opcode, payload):
        link.sendall(bytes([0x80 | opcode, 0x80 | len(payload)]) + bytes(4) + payload)
        return read_exactly(link, 2 + len(payload))

    for _ in range(2):
        vm.park()
        assert [exchange(0x9, b"ping%d" % n) for n in range(3)] == [b"\x8a\x05ping%d" % n for n in range(3)]
        vm.stays_parked(1)
        vm.wake()
        assert exchange(0x1, b"hello") == b"\x81\x05hello"


def dns_query(link, name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    link.send(struct.pack("!6H", 77, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, 1, 1))
    return socket.inet_ntoa(link.recv(512)[-4:])


def test_dnsmasq_answers_what_it_knows_from_the_sink_and_wakes_to_ask_upstream(vm):
    vm.run("echo nameserver 127.0.0.53 > /etc/resolv.conf; echo 198.18.7.7 known.test >> /etc/hosts")
    vm.start("dnsmasq -kR -a 127.0.0.53 -z --address=/far.test/198.18.8.8 -x /tmp/upstream.pid", 53, "udp")
    eventually(
        lambda: not vm.run("ip address show tentative")
    )  # Until then dnsmasq looks at its addresses each second.
    vm.run("dnsmasq -z -i eth0 -I lo")
    link = vm.connect(53, kind=socket.SOCK_DGRAM)
    assert dns_query(link, "known.test") == "198.18.7.7"
    vm.park()
    for _ in range(3):
        time.sleep(1)
        assert dns_query(link, "known.test") == "198.18.7.7"
    vm.stays_parked()
    assert dns_query(link, "far.test") == "198.18.8.8"
    assert "its copy called socket" in vm.woke()
