"""Each DHCP client renews its lease in a round, and never lets go of its address."""

import time

import pytest

from seamless.lab import guests
from tests.driving import eventually
from tests.ordinary_vm.test_idle_hours import lease_ends

pytestmark = pytest.mark.long
LEASE_SECONDS = 150
NETWORK = "/etc/systemd/network/vm1.network"
# Each goes on from the one before.
CLIENTS = {
    "networkd": "networkctl reconfigure eth0",
    "networkd-keeping": f"echo KeepConfiguration=yes >> {NETWORK}; networkctl reload",
    "dhclient": f"sed -i /^DHCP=/d {NETWORK}; networkctl reload; sleep 2; ip -4 address flush eth0; dhclient eth0",
    "NetworkManager": "pkill dhclient; systemctl mask --now systemd-networkd.socket systemd-networkd; "
    "ip -4 address flush eth0; systemctl unmask NetworkManager; systemctl start NetworkManager; "
    "nmcli connection add type ethernet ifname eth0 con-name lab ipv6.method manual "
    "ipv6.addresses {ipv6}/64; nmcli connection up lab",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_the_lease_is_renewed_and_the_vm_parks_again(vm, client):
    before = lease_ends(vm)
    guests.ssh(vm.station.ipv6, CLIENTS[client].format(ipv6=vm.station.ipv6))
    eventually(lambda: lease_ends(vm) > before, 90)
    login = vm.login()
    login.run("systemd-run -qu changes -p StandardOutput=truncate:/run/changes ip -4 monitor address")
    first = lease_ends(vm)
    vm.park()
    while lease_ends(vm) < first + LEASE_SECONDS / 3 or vm.status().state != "parked":
        assert lease_ends(vm) > time.time(), vm.api.why(vm.name)
        time.sleep(1)
    assert vm.events("woke")
    assert all("lease" in each for each in vm.events("woke"))
    assert "Deleted" not in login.run("systemctl stop changes; cat /run/changes")
