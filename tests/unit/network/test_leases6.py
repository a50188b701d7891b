"""What the gate learns of a guest's DHCPv6 leases, and how it renews them. dnsmasq delegates no prefixes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamless.network import dhcp, dhcp6, renewals
from seamless.network.frames import parse
from seamless.protocol import codec
from tests.unit.network.dhcp_samples import (
    DUID,
    LINK_LOCAL,
    RAPID_COMMIT,
    REBIND,
    RELEASE,
    RENEW,
    REPLY,
    SOLICIT,
    address_option,
    frame6,
    option,
    options_of,
    prefix_option,
)
from tests.unit.network.test_blind_gate import Bench
from tests.unit.samples import VM, VM6, VM_MAC

PREFIX = "2001:db8:100::"


def bench_with(*addresses):
    bench = Bench()
    bench.gate.lore.addresses.update({(VM_MAC, each): False for each in addresses})
    return bench


def renew(bench, on_failure=pytest.fail):
    bench.network.clear()
    seconds = bench.gate.renew_leases([bench], on_failure)
    return seconds, [parse(each) for each in bench.network]


def serial_of(request):
    return int.from_bytes(request.payload[1:4])


@pytest.mark.parametrize(
    ("confirmed", "code", "association"),
    [(VM6, 3, lambda seconds: address_option(VM6, seconds)), (LINK_LOCAL, 25, lambda s: prefix_option(PREFIX, 56, s))],
)
def test_a_rebind_names_the_client_and_its_binding_but_no_server_and_no_times(confirmed, code, association):
    bench = bench_with(confirmed)
    bench.gate.from_vm(bench, frame6(RENEW, 1, option(2, b"server"), option(39, b"\1\4web1"), association(300)))
    (request,) = renew(bench)[1]
    assert (request.source, request.destination, request.payload[0]) == (LINK_LOCAL, "ff02::1:2", REBIND)
    wanted = {1: DUID, 39: b"\1\4web1", code: association(0)[4:], 8: b"\0\0", 6: b"\0\x52"}
    assert options_of(request.payload) == wanted
    bench.arrive(frame6(REPLY, serial_of(request), association(3600)))
    assert (round(renew(bench)[0]), bench.upkeep, bench.activity) == (1200, [], [])


@pytest.mark.parametrize("reply", [prefix_option(PREFIX, 56), prefix_option("2001:db8:200::", 56, 3600), option(13)])
def test_a_reply_without_its_prefix_is_a_failure(reply, monkeypatch):
    monkeypatch.setattr(renewals, "_FIRST_RETRY_SECONDS", 0)
    bench, failures = bench_with(LINK_LOCAL), []
    bench.gate.from_vm(bench, frame6(RENEW, 1, prefix_option(PREFIX, 56)))
    for _ in range(8):
        # The gate's lock is free by then.
        (request,) = renew(bench, lambda text: failures.append((text, bench.gate._lock.locked())))[1]
        bench.arrive(frame6(REPLY, serial_of(request), reply))
    assert failures == [(f"no DHCP server renews its lease of {PREFIX}/56; the daemon keeps trying", False)]


def test_only_a_reply_to_its_own_question_teaches_a_lease_and_a_release_ends_it():
    bench, granted = bench_with(VM6, LINK_LOCAL), (address_option(VM6, 300), prefix_option(PREFIX, 56, 300))
    bench.gate.from_vm(bench, frame6(SOLICIT, 1, RAPID_COMMIT, prefix_option("::", 56)))
    bench.arrive(frame6(REPLY, 2, *granted), frame6(REPLY, 1, *granted, duid=b"another"))
    assert renew(bench)[1] == []
    bench.arrive(frame6(REPLY, 1, *granted))
    assert [dhcp6.describe(each) for each in bench.gate.leases()] == [VM6, f"{PREFIX}/56"]
    bench.gate.from_vm(bench, frame6(RELEASE, 3, granted[1]))
    assert [each.address for each in bench.gate.leases()] == [VM6]


def test_an_ipv6_lease_does_not_stop_the_guess_at_an_ipv4_one():
    bench = bench_with(VM, VM6, "2001:db8::11")
    bench.gate.from_vm(bench, frame6(RENEW, 1, address_option(VM6)))
    assert [each.source for each in renew(bench)[1]] == [LINK_LOCAL, VM]


def test_a_lease_in_an_older_journal_is_read():
    assert codec.from_plain(dhcp.Lease, {"mac": "m", "address": VM, "identity": ""}) == dhcp.Lease("m", VM)


def test_the_largest_rebind_fits_the_least_mtu():
    bench, prefixes = bench_with(LINK_LOCAL), (prefix_option(f"2001:db8:{each}00::", 56) for each in range(1, 12))
    names = (option(code, bytes(size)) for code, size in ((39, 256), (16, 256), (15, 40)))
    distinct = (each[:7] + bytes([number]) + each[8:] for number, each in enumerate(prefixes))
    bench.gate.from_vm(bench, frame6(RENEW, 1, *names, *distinct, duid=bytes(130)))
    (request,) = renew(bench)[1]
    assert 1000 < len(request.frame) - 14 <= 1280


@settings(max_examples=500, deadline=None)
@given(st.sampled_from([RENEW, REPLY]), st.integers(54, 170), st.binary(max_size=3), st.integers(60, 200))
def test_no_message_trips_it(kind, at, patch, size):
    bench = bench_with(VM6, LINK_LOCAL)
    bench.gate.from_vm(bench, frame6(SOLICIT, 1))
    frame = frame6(kind, 1, address_option(VM6, 300), prefix_option(PREFIX, 56, 300))
    frame = (frame[:at] + patch + frame[at + len(patch) :])[:size]
    bench.gate.from_vm(bench, frame)
    bench.arrive(frame)
    assert all(1 in options_of(each.payload) for each in renew(bench)[1])
