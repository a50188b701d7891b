"""Debian's servers, unchanged, with stock clients."""

import ftplib
import http.client
from dataclasses import dataclass

from seamless.lab import layout
from seamless.linux import libc
from tests.driving import ask

PHP = "echo '<?php echo 6 * 7;' > /var/www/html/sum.php"


class Ssh:
    request, port = "a keystroke", 22

    def __init__(self, vm):
        self._login = vm.login("-oServerAliveInterval=2", "-oServerAliveCountMax=30", f"-p{self.port}")

    def use(self):
        assert self._login.run("echo $((6 * 7))") == "42"


class Dropbear(Ssh):
    port = 2222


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
    "Dropbear": Server(
        "dropbear",
        2222,
        "dropbearconvert openssh dropbear /etc/ssh/ssh_host_ed25519_key /tmp/dropbear_key",
        "dropbear -F -p 2222 -r /tmp/dropbear_key",
        Dropbear,
    ),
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
PACKAGES = (
    "dropbear-bin",
    "vsftpd",
    "lighttpd",
    "php-cgi",
    "apache2",
    "libapache2-mod-php",
    "tomcat10",
    "redis-server",
)
UNITS = {
    "vsftpd": "vsftpd",
    "Lighttpd with PHP": "lighttpd",
    "Apache 2 with PHP": "apache2",
    "Tomcat": "tomcat10",
    "nginx": "nginx",
}


def stop_all(vm):
    vm.run(f"systemctl stop redis-server {' '.join(UNITS.values())}; systemctl reset-failed")


def start_in_vm(vm, name):
    """From its own systemd unit, until the VM's `opened` is closed."""
    server, unit = SERVERS[name], UNITS.get(name, "trial")
    if name != "OpenSSH":
        start = f"systemctl start {unit}" if name in UNITS else f"systemd-run -u {unit} {server.command}"
        ready = f"until ss -Hltn sport = :{server.port} | grep -q .; do sleep 1; done"
        vm.run(f"{server.setup}; {start}; {ready}", timeout=600)
        vm.opened.callback(vm.run, f"systemctl stop {unit}")
    if name == "Tomcat":  # It listens long before it has deployed its applications.
        vm.run("until grep -qs 'Server startup' /var/log/tomcat10/catalina*; do sleep 2; done", timeout=900)


def park_with_and_without_a_connection(vm, server):
    """Returns what woke it with none, the gateway with one, what woke it then, and the sink's size."""
    vm.policy(copy_max="512M", hold_deadline="25s", keepalive_ports=f"{Ssh.port},{Dropbear.port}")
    vm.park()
    assert vm.gateway(server.process).mode == "guard"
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
    return first_cause, gateway, cause, sink_bytes
