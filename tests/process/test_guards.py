"""Gateways without a copy, and the network around a parked VM."""

import hashlib
import random
import socket
import time

import pytest

from seamless.lab import layout, network
from seamless.linux.programs import ProgramFailed, run
from tests.driving import ask, client_counter, eventually, on_client, probe_often, read_exactly, read_until

OTHER = layout.Station("other", 200)


@pytest.mark.parametrize(
    ("feature", "policy", "reason"),
    [
        ("io_uring", {}, "it uses io_uring"),
        ("mptcp", {}, "MPTCP"),
        ("", {"copy_max": "1M"}, "more than copy_max"),
        ("", {"guard_processes": "pyth*"}, "guard_processes"),
        ("", {"copies": "off"}, "copies are off"),
        ("", {"owners": "nobody"}, "non-root owner"),
    ],
)
def test_a_guard_answers_probes_and_wakes_on_data(vm, feature, policy, reason):
    vm.start_gateway("store.py", "epoll", feature)
    vm.policy(**policy)
    link = vm.connect(7000, prepare=probe_often, protocol=socket.IPPROTO_MPTCP if feature == "mptcp" else 0)
    assert ask(link, "set colour red") == "stored"
    vm.park()
    assert (vm.gateway("python3").mode, reason in vm.gateway("python3").reason) == ("guard", True), vm.status()
    vm.stays_parked(3.5)
    assert ask(link, "get colour") == "red"
    assert vm.woke().startswith("TCP data from 198.18.0.2")


@pytest.mark.parametrize(("feature", "reason"), [("filtered", "has a filter"), ("one-interface", "one interface")])
def test_a_port_that_is_shut_by_its_socket_stays_shut(vm, feature, reason):
    vm.start_gateway("store.py", "epoll", "udp", feature)
    vm.park()
    assert reason in vm.gateway("python3").reason
    datagrams = vm.connect(7000, kind=socket.SOCK_DGRAM, prepare=lambda link: link.settimeout(1))
    datagrams.send(b"ping")
    with pytest.raises((TimeoutError, ConnectionRefusedError)):
        datagrams.recv(100)


@pytest.mark.parametrize("free", ["2M", "0"])
def test_a_guest_whose_run_is_full_parks_with_guards_and_is_left_clean(vm, free):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.run(f"mount -o remount,size=16M /run; cat /dev/zero > /run/filler || truncate -s -{free} /run/filler")
    vm.park()
    assert "the guest's /run has only" in vm.gateway("python3").reason
    assert ask(link, "set colour red") == "stored"
    with vm.api.keep_awake(vm.name):
        assert vm.run("find /run -path '*/groups/*'; pgrep -x sleep || true") == ""


def test_a_32_bit_process_is_guarded(vm):
    vm.run("python3 /gateways/echo32.py /tmp/echo32")
    vm.start("/tmp/echo32", 7000)
    link = vm.connect(7000)
    assert ask(link, "one") == "one"
    vm.park()
    assert (vm.gateway("echo32").mode, vm.gateway("echo32").reason) == ("guard", "it is a 32-bit process")
    assert ask(link, "two") == "two"


def test_a_freeze_that_is_called_off_at_any_moment_leaves_the_original_running(vm):
    vm.start_gateway("store.py", "threads", "futexes")
    link = vm.connect(7000)
    digest, modes = ask(link, "grow 16"), set()
    for milliseconds in (1, 10, 25, 50, 100, 20_000):
        vm.policy(hold_deadline=f"{milliseconds}ms")
        vm.park()
        modes.add(vm.gateway("python3").mode)
        vm.wake()
        assert ask(link, "digest") == digest
    assert modes == {"guard", "copy"}


@pytest.mark.network
def test_a_new_connection_is_served_from_its_first_syn(vm):
    vm.start("nginx", 80)
    vm.park()
    assert vm.gateway("nginx").mode == "guard"
    retransmissions = client_counter("TCPSynRetrans")
    assert vm.get().startswith("HTTP/1.1 200 OK")
    assert client_counter("TCPSynRetrans") == retransmissions
    assert vm.woke().endswith("to port 80")


@pytest.mark.network
def test_noise_pings_and_scans_of_closed_ports_do_not_wake(vm):
    vm.start_gateway("store.py", "epoll", "udp")
    vm.park()
    on_client("ip", "neighbour", "flush", "all")
    for address in (vm.station.ipv4, vm.station.ipv6):
        assert " 0% packet loss" in on_client("ping", "-c2", "-i0.2", address)
        for port in range(1000, 1030):
            with pytest.raises(ConnectionRefusedError):
                vm.connect(port, address)
        closed = vm.connect(999, address, socket.SOCK_DGRAM)
        closed.send(b"anybody?")
        with pytest.raises(ConnectionRefusedError):
            closed.recv(10)
    noise = vm.connect(9, kind=socket.SOCK_DGRAM)
    noise.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    for _ in range(1200):  # More than the VM's queue holds.
        for group in ("198.18.0.255", "224.0.0.251"):
            noise.sendto(b"open", (group, 7000))
    vm.stays_parked(1)
    assert ask(vm.connect(7000), "ping") == "pong"


@pytest.mark.network
def test_queued_bytes_and_unfinished_connections_arrive_once(vm):
    vm.start_gateway("queues.py")
    control, unsent, half_closed, unaccepted = (vm.connect(7000) for _ in range(4))
    sent = int(read_until(control))
    unread = {link: random.randbytes(30_000) for link in (unsent, half_closed, unaccepted)}
    for link, data in unread.items():
        link.sendall(data)
    half_closed.shutdown(socket.SHUT_WR)
    time.sleep(0.5)
    vm.park()
    assert vm.gateway("python3").mode == "copy", vm.status().gateways
    vm.stays_parked(1)
    # Reading lets the sink send some of the queue, and the VM sends the rest.
    received = read_exactly(unsent, sent // 3)
    vm.wake()
    received += read_exactly(unsent, sent - sent // 3)
    assert received == random.Random(1).randbytes(8 << 20)[:sent]
    control.sendall(b"done\n")
    for link in (unsent, unaccepted):
        link.shutdown(socket.SHUT_WR)
    assert [read_until(control).decode().strip() for _ in unread] == [
        hashlib.md5(d).hexdigest() for d in unread.values()
    ]
    assert unsent.recv(1) == b""


def test_a_half_open_connection_completes_after_the_wake(vm):
    vm.start_gateway("store.py", "epoll")
    on_client(
        "nft", "table inet t { chain c { type filter hook output priority 0; tcp dport 7000 tcp flags ack drop; }; }"
    )
    try:
        link = vm.connect(7000)
        assert "SYN-RECV" in vm.run("ss -Htn state all")
        vm.park()
    finally:
        on_client("nft", "delete table inet t")
    assert ask(link, "n 0") == "0"


def test_a_port_published_by_dnat_wakes(vm):
    vm.start_gateway("store.py", "epoll")
    vm.run("nft 'table ip t { chain c { type nat hook prerouting priority -100; tcp dport 8080 redirect to 7000; }; }'")
    vm.park()
    assert vm.gateway("NAT").ports == ("tcp/8080",)
    assert ask(vm.connect(8080), "ping") == "pong"
    assert vm.woke().endswith("to port 8080")


def test_a_containers_connection_is_kept_alive_and_wakes(vm):
    vm.run(
        "ip netns add box && ip link add box0 up type veth peer eth0 netns box && "
        "ip addr add 198.19.9.1/24 dev box0 && "
        "ip -n box addr add 198.19.9.2/24 dev eth0 && ip -n box link set eth0 up && "
        "ip -n box route add default via 198.19.9.1 && sysctl -qw net.ipv4.ip_forward=1 && "
        "nft 'table ip t { chain c { type nat hook prerouting priority -100; "
        "tcp dport 8080 dnat to 198.19.9.2:7000; }; }'"
        "; setsid ip netns exec box python3 /gateways/store.py epoll </dev/null >/dev/null 2>&1 & "
        "until ip netns exec box ss -Hltn | grep -q 7000; do sleep 0.1; done"
    )
    link = vm.connect(8080, prepare=probe_often)
    assert ask(link, "set colour teal") == "stored"
    vm.park()
    vm.stays_parked(3.5)
    assert ask(link, "get colour") == "teal"


def test_a_firewall_stays_shut_and_accepts_grafted_connections(vm):
    vm.start_gateway("store.py", "threads")
    vm.start("nginx", 80)
    vm.run(
        "sysctl -qw net.netfilter.nf_conntrack_tcp_loose=0; nft 'table inet t { "
        "chain i { type filter hook input priority 0; policy drop; ct state established accept; "
        "tcp dport 7000 ct state new accept; }; "
        "chain o { type filter hook output priority 0; policy drop; ct state established accept; }; }'"
    )
    link = vm.connect(7000)
    vm.park()
    assert vm.gateway("python3").mode == "copy"
    for _ in range(100):  # Far past the window that the guest's conntrack knows.
        assert ask(link, f"set filler {'x' * 4000}") == "stored"
    with pytest.raises(TimeoutError):
        vm.connect(81, prepare=lambda closed: closed.settimeout(0.5))
    vm.stays_parked()
    with pytest.raises(TimeoutError):
        vm.connect(80, prepare=lambda blocked: blocked.settimeout(1))
    vm.woke()
    assert ask(link, "open") == "True"
    vm.park()
    with pytest.raises(ProgramFailed):
        on_client("ping", "-c1", "-W1", vm.name)


@pytest.fixture
def remote_client():
    """A namespace behind the client host, which routes for it."""
    name, router = layout.netns_name("remote"), layout.CLIENT_NETNS
    run("ip", "netns", "add", name)
    try:
        run("ip", "-n", router, "link", "add", "far", "up", "type", "veth", "peer", "eth0", "netns", name)
        run("ip", "-n", router, "address", "add", "198.19.0.1/24", "dev", "far")
        commands = b"address add 198.19.0.2/24 dev eth0\nlink set eth0 up\nroute add default via 198.19.0.1\n"
        run("ip", "-n", name, "-batch", "-", stdin=commands)
        on_client("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        yield name
    finally:
        run("ip", "netns", "delete", name)


@pytest.mark.network
def test_a_second_address_a_second_nic_and_a_client_behind_a_router(vm, remote_client):
    vm.add_nic(OTHER, "eth1")
    vm.run(
        "ip addr flush eth1 && ip addr add 198.18.1.2/24 dev eth1 && ip addr add 198.18.0.201/24 dev eth0 && "
        f"ip route add default via {layout.CLIENT.ipv4}"
    )
    on_client("ip", "address", "replace", "198.18.1.1/24", "dev", "eth0")
    vm.start_gateway("store.py", "epoll")
    ways = [{"address": "198.18.0.201"}, {"address": "198.18.1.2"}, {"namespace": remote_client}]
    links = [vm.connect(7000, **way) for way in ways]
    for way in ways:
        vm.park()
        assert [ask(link, "ping") for link in links] == ["pong"] * 3
        vm.stays_parked()
        with vm.connect(7000, **way) as fresh:
            assert ask(fresh, "ping") == "pong"
        assert [ask(link, "open") for link in links] == ["True"] * 3


@pytest.mark.network
def test_a_parked_vm_keeps_its_vlan_or_its_isolation(vm, bridge_kind):
    vm.start_gateway("store.py", "epoll")
    client_port = f"port{layout.CLIENT.number}"

    def separate(apart):
        if bridge_kind == "ovs":
            network.ovs_vsctl(
                "set", "port", vm.port, "tag=20", "--", "set", "port", client_port, f"tag={10 if apart else 20}"
            )
        else:
            for port in (vm.port, client_port):
                run(*layout.on_host(), "bridge", "link", "set", "dev", port, "isolated", "on" if apart else "off")

    if bridge_kind == "ovs":
        vm.opened.callback(network.ovs_vsctl, "clear", "port", client_port, "tag")
    vm.opened.callback(separate, False)
    separate(False)
    on_client("ping", "-c1", vm.name)  # The client now knows the VM's MAC address.
    separate(True)
    vm.park()
    with pytest.raises(OSError, match=r"timed out|No route"):
        vm.connect(7000, prepare=lambda link: link.settimeout(1))
    vm.stays_parked()
    separate(False)
    assert ask(vm.connect(7000), "ping") == "pong"


@pytest.mark.network
def test_the_operators_filters_stay_and_keep_their_effect(vm, bridge_kind):
    vm.start_gateway("store.py", "epoll")
    vm.start("nginx", 80)
    if bridge_kind == "ovs":
        add, show = (
            f"ovs-ofctl add-flow {layout.BRIDGE} priority=7,tcp,tp_dst=80,actions=drop",
            "ovs-ofctl --no-stats dump-flows br0",
        )
        remove = f"ovs-ofctl del-flows {layout.BRIDGE} tcp,tp_dst=80"
    else:
        chain = f"type filter hook forward priority 0; oif {vm.port} tcp dport 80 drop;"
        add = f"nft 'table bridge t {{ chain c {{ {chain} }}; }}'"
        show, remove = "nft list ruleset", "nft delete table bridge t"
    run(*layout.on_host(), "sh", "-c", add)
    vm.opened.callback(run, *layout.on_host(), "sh", "-c", remove)
    before = run(*layout.on_host(), "sh", "-c", show)
    vm.park()
    with pytest.raises(TimeoutError):
        vm.connect(80, prepare=lambda link: link.settimeout(0.5))
    vm.stays_parked()
    assert ask(vm.connect(7000), "ping") == "pong"
    eventually(lambda: run(*layout.on_host(), "sh", "-c", show) == before)


@pytest.mark.open_vswitch
def test_a_parked_guest_cannot_claim_another_vms_address_past_the_hosts_filter(make_vm):
    honest, liar = make_vm(), make_vm()
    honest.start_gateway("store.py", "epoll")
    liar.run(f"ip address add {honest.station.ipv4}/24 dev eth0")
    spoofed = f"arp,dl_src={liar.station.mac},arp_spa={honest.station.ipv4}"
    run(*layout.on_host(), "ovs-ofctl", "add-flow", layout.BRIDGE, f"priority=7,{spoofed},actions=drop")
    liar.opened.callback(run, *layout.on_host(), "ovs-ofctl", "del-flows", layout.BRIDGE, spoofed)
    liar.park()
    for _ in range(5):
        on_client("ip", "neighbour", "flush", "all")
        assert ask(honest.connect(7000), "ping") == "pong"
    liar.stays_parked()
    assert "n_packets=0" not in run(*layout.on_host(), "ovs-ofctl", "dump-flows", layout.BRIDGE, spoofed)
