"""Answer for a parked VM's kernel, as far as it is known what that would say."""

import time
from collections.abc import Iterator

from seamless.network import replies
from seamless.network.frames import Kind, Packet
from seamless.network.hold import Held
from seamless.network.lore import Lore


def answers(held: Held, lore: Lore, is_blind: bool) -> list[bytes] | None:
    """To a packet that needs no process of the guest's. None if only the guest can tell."""
    nic, packet = held
    if packet.kind is Kind.NEIGHBOUR:
        link = nic.mac + packet.tags
        if not replies.asks_for_address(packet):
            return []
        if (is_router := lore.addresses.get((link, packet.destination))) is not None:
            return [replies.neighbour_reply(packet, nic.mac, is_router)]
        return None if is_blind and lore.may_have(link, packet.destination) else []
    if packet.kind is Kind.PING:
        return [replies.ping_reply(packet)]
    if packet.kind is Kind.ICMP:
        return list(_reports(lore, nic.mac, packet)) if replies.is_group_query(packet) else []
    return [replies.refusal(packet)]


def remembered_answers(packet: Packet, lore: Lore) -> list[bytes] | None:
    """To a packet that the guest's firewall must judge."""
    is_answered, until = lore.pings.get((packet.source, packet.destination), (False, 0))
    if packet.kind is Kind.PING and time.monotonic() < until:
        return [replies.ping_reply(packet)] if is_answered else []
    return None


def _reports(lore: Lore, mac: bytes, query: Packet) -> Iterator[bytes]:
    """Without them a switch that snoops would stop passing NDP's requests on."""
    addresses = [address for link, address in lore.addresses if link == mac and ":" in address]
    source = next((address for address in addresses if address.startswith("fe80:")), "::")
    groups, asked = {*map(replies.solicited_group, addresses), *lore.groups.get(mac, ())}, replies.queried_group(query)
    for group in groups & {asked} if asked else groups:
        yield replies.group_report(mac, source, group)
