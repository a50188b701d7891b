"""Debian's servers, unchanged, with stock clients. What the tests see becomes the table in docs/compatibility.md."""

import ftplib
import http.client
import os
import re
import socket
import ssl
import struct
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from seamless.lab import layout
from seamless.lab.clients import KEEPALIVES
from seamless.linux import libc
from tests.driving import ask, eventually, read_exactly, read_until

TABLE = Path(__file__).parents[2] / "docs/compatibility.md"
PHP = "echo '<?php echo 6 * 7;' > /var/www/html/sum.php"


class Ssh:
    request = "a keystroke"

    def __init__(self, vm):
        self._login = vm.login(*KEEPALIVES)

    def use(self):
        assert self._login.run("echo $((6 * 7))") == "42"


class Ftp:
    request = "`LIST`"

    def __init__(self, vm):
        self.client = ftplib.FTP(timeout=30)
        vm.opened.callback(self.client.close)
        with libc.in_network(layout.netns_path(layout.CLIENT_NETNS)):
            self.client.connect(vm.station.ipv4)
        self.client.login()

    def use(self):
        with libc.in_network(layout.netns_path(layout.CLIENT_NETNS)):
            assert self.client.nlst() == ["hello"]


def http_client(port, path, expected):
    class Http:
        request = "a request"

        def __init__(self, vm):
            self._client = http.client.HTTPConnection(vm.station.ipv4, port)
            self._client.auto_open = False  # A lost connection must fail the test, not be replaced.
            self._client.sock = vm.connect(port)
            self.use()

        def use(self):
            self._client.request("GET", path)
            assert expected in self._client.getresponse().read().decode()

    return Http


class Redis:
    request = "a command"

    def __init__(self, vm):
        self._link, self._count = vm.connect(6379), 0
        self.use()

    def use(self):
        self._count += 1
        assert ask(self._link, f"INCR {id(self)}\r") == f":{self._count}"


@dataclass(frozen=True)
class Server:
    process: str
    port: int
    setup: str
    command: str
    client: type


# Web servers close an idle connection after a few seconds by default, so theirs are given longer.
SERVERS = {
    "Dropbear": Server("dropbear", 22, "mkdir -p /etc/dropbear", "dropbear -RF", Ssh),
    "vsftpd": Server(
        "vsftpd",
        21,
        "mkdir -p /run/vsftpd/empty; touch /srv/ftp/hello; echo anonymous_enable=YES >> /etc/vsftpd.conf",
        "vsftpd",
        Ftp,
    ),
    "OpenSSH": Server("sshd", 22, "chmod 600 /etc/ssh/*_key", "/usr/sbin/sshd -D", Ssh),
    "Lighttpd with PHP": Server(
        "lighttpd",
        80,
        f"{PHP}; install -do www-data /run/lighttpd; lighty-enable-mod fastcgi-php; "
        "echo 'server.max-keep-alive-idle = 300' >> /etc/lighttpd/lighttpd.conf",
        "lighttpd -Df /etc/lighttpd/lighttpd.conf",
        http_client(80, "/sum.php", "42"),
    ),
    "Apache 2 with PHP": Server(
        "apache2",
        80,
        f"{PHP}; echo 'KeepAliveTimeout 300' >> /etc/apache2/apache2.conf",
        "apache2ctl -DFOREGROUND",
        http_client(80, "/sum.php", "42"),
    ),
    "Tomcat": Server(
        "java",
        8080,
        'sed -i \'s/connectionTimeout="[0-9]*"/connectionTimeout="300000"/\' /etc/tomcat10/server.xml',
        "env CATALINA_BASE=/var/lib/tomcat10 CATALINA_TMPDIR=/tmp /usr/share/tomcat10/bin/catalina.sh run",
        http_client(8080, "/", "It works"),
    ),
    "nginx": Server("nginx", 80, "true", "nginx", http_client(80, "/", "<html")),
    "Redis": Server("redis-server", 6379, "true", "redis-server --protected-mode no --dir /tmp", Redis),
}


def start(vm, name):
    server = SERVERS[name]
    vm.run(server.setup)
    if name == "Dropbear":
        vm.run("dropbearconvert openssh dropbear /etc/ssh/ssh_host_ed25519_key /etc/dropbear/dropbear_ed25519_host_key")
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
    vm.policy(copy_max="512M", hold_deadline="20s")
    vm.park()
    assert {gateway.mode for gateway in vm.status().gateways} == {"guard"}
    vm.stays_parked(1)
    client = server.client(vm)
    first_cause = vm.woke()
    assert first_cause.endswith(f"to port {server.port}")

    vm.park()
    vm.stays_parked(5)
    gateway = vm.gateway(server.process)
    # Only a copy that was restored and ran can have been stopped by its own timer.
    assert gateway.mode == "copy" or "its copy is stopped" in gateway.reason, gateway
    sink_bytes = vm.status().sink_bytes
    client.use()
    cause = vm.woke()
    client.use()
    server.client(vm).use()
    mode = "copy" if gateway.mode == "copy" else f"copy, then guard: {gateway.reason.split(' with no')[0]}"
    record(
        name,
        [
            f"guard: {in_general(first_cause)}",
            mode,
            f"{client.request}: {in_general(cause)}",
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
    assert "dnsmasq called socket" in vm.woke()
