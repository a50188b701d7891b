"""A host as operators have it: VLANs, a NAT network and a firewall."""

import os
import signal

import pytest

from seamless.config.settings import DaemonSettings
from seamless.lab import images, layout, network
from seamless.linux.programs import run
from seamless.sink.image import import_sink_image
from tests.driving import ask, eventually, on_client
from tests.nftables import dropping

FIREWALL = """
flush ruleset
table ip host {
    chain publish { type nat hook prerouting priority -100; iifname uplink tcp dport 7000 dnat to 198.19.1.2; }
    chain hide { type nat hook postrouting priority 100; oifname uplink masquerade; }
    chain pass { type filter hook forward priority 0; policy drop; ct state established accept; ct status dnat accept; }
}
"""
UPLINK, FAR_CLIENT = layout.Station("uplink", 210), layout.Station("far", 211)
SETTINGS = (
    "nft -s list ruleset; cd /proc/sys/net; grep -rs . ipv4/ip_forward ipv4/conf/all ipv6/conf/all/forwarding bridge"
)


def on_host(script, stdin=""):
    return run(*layout.on_host(), "sh", "-ec", script, stdin=stdin.encode())


@pytest.fixture
def two_vlans():
    """The lab's client is on VLAN 10. A second client, and the uplink of the host's NAT bridge, are on VLAN 20."""
    far = layout.netns_name("far")
    run("ip", "netns", "add", far)
    ports = [network.plug_in(FAR_CLIENT, far, "ovs"), network.plug_in(UPLINK, layout.HOST_NETNS, "ovs", "uplink")]
    for port, vlan in ((f"port{layout.CLIENT.number}", 10), *((port, 20) for port in ports)):
        network.ovs_vsctl("set", "port", port, f"tag={vlan}")
    on_host(
        "ip link add nat0 up type bridge; ip addr add 198.19.1.1/24 dev nat0; echo 1 > /proc/sys/net/ipv4/ip_forward"
    )
    on_host("nft -f -", FIREWALL)
    yield far
    on_host("nft flush ruleset; ip link delete nat0; ip link delete uplink; echo 0 > /proc/sys/net/ipv4/ip_forward")
    network.ovs_vsctl(
        "del-port", ports[0], "--", "del-port", ports[1], "--", "clear", "port", f"port{layout.CLIENT.number}", "tag"
    )
    run("ip", "netns", "delete", far)


@pytest.mark.open_vswitch
def test_bridged_and_nat_guests_on_two_vlans_stay_connected_and_apart(host, two_vlans, make_vm):
    bridged, behind_nat = make_vm(), make_vm("bridge", "nat0")
    network.ovs_vsctl("set", "port", bridged.port, "tag=10")
    behind_nat.run("ip addr flush eth0; ip addr add 198.19.1.2/24 dev eth0; ip route add default via 198.19.1.1")
    for vm in (bridged, behind_nat):
        vm.start_gateway("store.py", "epoll")
    links = [bridged.connect(7000), behind_nat.connect(7000, UPLINK.ipv4, namespace=two_vlans)]
    settings = on_host(f"{SETTINGS} || true")

    def connected_and_apart():
        assert [ask(link, "ping") for link in links] == ["pong", "pong"]
        for address, namespace in ((bridged.station.ipv4, two_vlans), (UPLINK.ipv4, layout.CLIENT_NETNS)):
            with pytest.raises(OSError, match=r"timed out|No route"):
                bridged.connect(7000, address, namespace=namespace, prepare=lambda link: link.settimeout(0.3))
        assert on_host(f"{SETTINGS} || true") == settings

    # What installing does to a host: Docker gets the sink's image, and the daemon starts.
    host.stop()
    import_sink_image(layout.DOCKER_HOST, images.sink_archive(print), DaemonSettings.sink_image)
    host.start()
    connected_and_apart()
    for vm in (bridged, behind_nat):
        vm.policy(keepalive_ports="7000")  # Or the first ping would wake it after a few seconds.
        vm.park()
    connected_and_apart()
    on_host("nft -f -", FIREWALL)
    connected_and_apart()
    for vm in (bridged, behind_nat):
        vm.stays_parked()
    assert ask(behind_nat.connect(7000, UPLINK.ipv4, namespace=two_vlans), "ping") == "pong"
    bridged.wake()
    connected_and_apart()


@pytest.mark.open_vswitch
def test_a_restart_of_open_vswitch_leaves_a_parked_vm_reachable(vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.park()
    # Until the flows are back, frames reach the VM's own port. A stand-in's kernel would answer, unlike a paused VM.
    with dropping(vm.namespace, "tcp dport 7000"):
        os.kill(layout.service_pid("ovs-vswitchd"), signal.SIGKILL)
        assert ask(link, "set colour brown") == "stored"
    eventually(lambda: "0x5ea31e55" in on_host(f"ovs-ofctl dump-flows {layout.BRIDGE} || true"))
    vm.stays_parked()
    assert ask(vm.connect(7000), "get colour") == "brown"


@pytest.mark.network
def test_jumbo_frames_pass_while_parked(vm):
    ports = f"{vm.port} port{layout.CLIENT.number}"

    def set_mtu(size):
        on_host(f"for port in {ports}; do ip link set $port mtu {size}; done")
        on_client("ip", "link", "set", "eth0", "mtu", str(size))

    vm.opened.callback(set_mtu, 1500)
    set_mtu(9000)
    vm.run("ip link set eth0 mtu 9000")
    vm.park()
    assert " 0% packet loss" in on_client("ping", "-c2", "-i0.2", "-Mdo", "-s8972", vm.name)
    vm.stays_parked()


def test_a_bridge_with_stp_keeps_its_address_and_a_vm_on_disk_reachable(make_vm):
    ip = "ip -o link show stp0 | grep -o 'ether [^ ]*'"
    on_host("ip link add stp0 up type bridge stp_state 1 forward_delay 200; ip addr add 198.19.2.1/24 dev stp0")
    try:
        vm = make_vm("bridge", "stp0")
        vm.run("ip addr flush eth0; ip addr add 198.19.2.2/24 dev eth0")
        on_host(f"ip link set {vm.port} address fe:54:00:00:00:01")  # as libvirt's taps have
        vm.start_gateway("store.py", "epoll")
        eventually(lambda: "forwarding" in on_host(f"bridge link show dev {vm.port}"))
        link, address = vm.connect(7000, "198.19.2.2", namespace=layout.HOST_NETNS), on_host(ip)
        vm.park(strategy="disk")
        assert "forwarding" in on_host("bridge link show | grep slo-")
        assert (ask(link, "ping"), on_host(ip)) == ("pong", address)
        on_host("ip link set dev stp0 type bridge forward_delay 600")
        assert ask(vm.connect(7000, "198.19.2.2", namespace=layout.HOST_NETNS), "ping") == "pong"
        assert "forwarding" not in on_host(f"bridge link show dev {vm.port}")
        with vm.api.keep_awake(vm.name):
            assert "forwarding" in on_host(f"bridge link show dev {vm.port}")
            assert (ask(link, "ping"), on_host(ip)) == ("pong", address)
        vm.opened.close()
    finally:
        on_host("ip link delete stp0")
