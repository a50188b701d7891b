"""What a park must never do to a real guest."""

import socket

import pytest

from seamless.lab import layout
from tests.driving import ask


def test_a_units_allow_list_holds_while_it_is_parked(vm):
    rules = ("IPAddressDeny=any", f"IPAddressAllow={layout.CLIENT.ipv4}")
    vm.start_unit("store", "epoll", "udp", port=7000, properties=rules)
    link = vm.connect(7000)
    vm.park(strategy="ram")
    assert "has an address filter" in vm.gateway("python3").reason
    stranger = vm.connect(7000, vm.station.ipv6, socket.SOCK_DGRAM, prepare=lambda link: link.settimeout(2))
    stranger.send(b"ping")
    with pytest.raises(TimeoutError):
        stranger.recv(100)
    assert ask(link, "ping") == "pong"
