"""Bounds on what a guest may claim to have, so that choosing and judging stay quick and cannot trip."""

import ipaddress

from seamless.protocol.errors import BadMessage, Refused
from seamless.protocol.inventory import Inventory

_MOST_TEXT = 1000


def vet(inventory: Inventory) -> None:
    addresses = [address for each in inventory.interfaces for address in each.addresses]
    routes = [route for each in inventory.interfaces for route in each.routes]
    counts = {
        "sockets": (len(inventory.sockets), 20_000),
        "holders of sockets": (sum(len(each.pids) for each in inventory.sockets), 40_000),
        "network-facing processes": (len(inventory.processes), 1000),
        "interfaces": (len(inventory.interfaces), 1000),
        "addresses": (len(addresses), 2000),
        "routes": (len(routes), 4000),
        "published port ranges": (len(inventory.firewall.published), 1000),
        "mapped files": (sum(len(each.files) for each in inventory.processes), 100_000),
        "inhibitors": (len(inventory.inhibitors), 1000),
        "CPU flags": (len(inventory.cpu_flags), 1000),
    }
    for what, (count, most) in counts.items():
        if count > most:
            raise Refused(f"the guest has {count} {what}; a VM with more than {most} is not parked")
    ends = [end for each in inventory.sockets for end in (each.local, each.peer) if end]
    networks = [*addresses, *(route.destination for route in routes)]
    hosts = [*(end.address for end in ends), *(route.gateway for route in routes if route.gateway is not None)]
    texts = [
        *(text for each in inventory.interfaces for text in (each.name, each.mac)),
        *(text for each in inventory.processes for file in each.files for text in (file.key, file.source)),
        *(text for each in inventory.processes for text in (each.name, each.unit, each.obstacle)),
        *(text for each in inventory.sockets for text in (each.protocol, each.state, each.obstacle)),
        *(inventory.copy_obstacle, *inventory.inhibitors, *inventory.firewall.published),
        *(*inventory.cpu_flags, *networks, *hosts),
    ]
    if any(len(text) > _MOST_TEXT for text in texts):
        raise BadMessage(f"the agent sent a name or a reason of more than {_MOST_TEXT} characters")
    if not all(0 <= end.port < 1 << 16 for end in ends):
        raise BadMessage("the agent sent a port that is none")
    try:
        for network in networks:
            ipaddress.ip_interface(network)
        for host in hosts:
            ipaddress.ip_address(host)
    except ValueError:
        raise BadMessage("the agent sent an address that is none") from None
