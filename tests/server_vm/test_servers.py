"""The servers of the process tier again, from their own systemd units in a real VM."""

import pytest

from seamless.lab import layout
from tests.servers import SERVERS, park_with_and_without_a_connection
from tests.vm.real_vm import RealVm, checked, lab

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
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


@pytest.fixture(scope="module")
def server_lab(bridge_kind):
    with lab(bridge_kind, packages=PACKAGES):
        RealVm(layout.VMS[0]).run(f"systemctl stop redis-server {' '.join(UNITS.values())}; systemctl reset-failed")
        yield


@pytest.mark.parametrize("name", sorted(SERVERS, key=lambda name: name == "Tomcat"))
def test_a_server_works_with_and_without_an_open_connection(server_lab, bridge_kind, name):
    server, unit = SERVERS[name], UNITS.get(name, "trial")
    with checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        if name != "OpenSSH":
            start = f"systemctl start {unit}" if name in UNITS else f"systemd-run -u {unit} {server.command}"
            ready = f"until ss -Hltn sport = :{server.port} | grep -q .; do sleep 1; done"
            vm.run(f"{server.setup}; {start}; {ready}", timeout=600)
            vm.opened.callback(vm.run, f"systemctl stop {unit}")
        if name == "Tomcat":  # It listens long before it has deployed its applications.
            vm.run("until grep -qs 'Server startup' /var/log/tomcat10/catalina*; do sleep 2; done", timeout=900)
        print(*park_with_and_without_a_connection(vm, server), sep="\n")
