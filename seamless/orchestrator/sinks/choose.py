"""Choose: which gateways get a copy, and why each of the others is guarded."""

import ipaddress
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from seamless.config.settings import MIB, VmSettings
from seamless.network.plan import Plan
from seamless.orchestrator.idle.process_rules import rule_for
from seamless.orchestrator.store.records import CopyGroup
from seamless.protocol.api import GatewayStatus
from seamless.protocol.inventory import Firewall, Interface, Inventory, Process, Socket
from seamless.protocol.nic import Nic
from seamless.protocol.state import Endpoint
from seamless.sink.cpu import cpu_obstacle
from seamless.sink.file_cache import BYTES_PER_VM

MOST_COPIES = 256  # processes, for one VM. An SSH login has two.
MOST_FULL_COPIES = 32  # All of them together have at most this many times `copy_max`.
_MOST_SOCKETS = 1000  # for one group
_DHCP_CLIENT_PORTS = {"udp/68", "udp/546"}
_WILDCARDS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Choice:
    plan: Plan
    interfaces: tuple[Interface, ...]  # that the sink takes over
    inward_networks: tuple[str, ...]
    groups: tuple[CopyGroup, ...]
    gateways: tuple[GatewayStatus, ...]
    copy_obstacle: str  # why the guest can have no copies at all
    with_watchdog: frozenset[str]  # the tokens of groups that must not stay frozen for long. They come last.
    makes_drafts: bool


def _addresses(interfaces: Iterable[Interface]) -> tuple[str, ...]:
    return tuple(address.partition("/")[0] for interface in interfaces for address in interface.addresses)


def choose(
    inventory: Inventory, nics: Sequence[Nic], settings: VmSettings, host_flags: Collection[str], remote: bool = False
) -> Choice:
    usable = [each for each in inventory.interfaces if each.plain and each.addresses]
    interfaces = tuple(filter(None, (next((each for each in usable if each.mac == nic.mac), None) for nic in nics)))
    processes = {process.pid: process for process in inventory.processes}
    ignored = {pid for pid, each in processes.items() if rule_for(settings, each.name, each.unit)[0] == "ignore"}
    served = {(each.protocol, each.local.port) for each in inventory.sockets if not each.peer}
    # Only what an ignored process opened itself is background. Its listening ports still wake the VM.
    background = tuple(
        each
        for each in inventory.sockets
        if each.peer and each.pids and ignored >= set(each.pids) and (each.protocol, each.local.port) not in served
    )
    addresses = (_addresses(interfaces), _addresses(inventory.interfaces))
    plan = Plan(*addresses, inventory.sockets, inventory.firewall, background)
    inner_routes = (
        route.destination for each in inventory.interfaces if each not in interfaces for route in each.routes
    )
    inward = ("127.0.0.0/8", "0.0.0.0/32", "::/127", *plan.guest_addresses, *inner_routes)

    reachable = [each for each in inventory.sockets if each.local.address in (*plan.sink_addresses, *_WILDCARDS)]
    guest_obstacle = _guest_obstacle(inventory, settings, host_flags, remote)
    sharers = _unconnected_udp(inventory.sockets)
    groups: list[CopyGroup] = []
    gateways: list[GatewayStatus] = []
    with_watchdog, taken_bytes = set(), 0
    for pids, sockets in _connected(each for each in reachable if _wants_copy(each, settings)):
        members = [processes[pid] for pid in pids if pid in processes]
        name = members[0].name if members else "unknown"
        size_bytes = sum(each.private_bytes for each in members)
        full = sum(len(group.pids) for group in groups) + len(pids) > MOST_COPIES
        full |= taken_bytes + size_bytes > MOST_FULL_COPIES * settings.copy_max_bytes
        obstacle = guest_obstacle or _obstacle(members, sockets, inventory.firewall, sharers, settings)
        obstacle = obstacle or _device_obstacle(sockets, interfaces)
        obstacle = obstacle or ("the VM already has as many stand-in copies as it may" if full else "")
        if not obstacle:
            groups.append(CopyGroup(secrets.token_hex(8), name, pids, sockets))
            taken_bytes += size_bytes
            if any(each.may_have_watchdog for each in members):
                with_watchdog.add(groups[-1].token)
        reason = obstacle or "it has an open connection or a bound UDP port"
        gateways.append(GatewayStatus(name, "guard" if obstacle else "copy", reason, pids, _ports(sockets)))
    covered = {pid for gateway in gateways for pid in gateway.pids}
    gateways += _listeners(reachable, processes, covered, settings)
    gateways += (
        GatewayStatus("NAT", "guard", "a rule in the guest publishes it", (), (ports,))
        for ports in inventory.firewall.published
    )
    groups.sort(key=lambda group: group.token in with_watchdog)
    return Choice(
        plan,
        interfaces,
        inward,
        tuple(groups),
        tuple(gateways),
        guest_obstacle,
        frozenset(with_watchdog),
        inventory.makes_drafts,
    )


def _is_ignored(socket: Socket, settings: VmSettings) -> bool:
    peer = socket.peer
    return bool(peer and any(ipaddress.ip_address(peer.address) in network for network in settings.ignore_sources))


def _wants_copy(socket: Socket, settings: VmSettings) -> bool:
    return socket.state in ("established", "bound") and bool(socket.pids) and not _is_ignored(socket, settings)


def _connected(sockets: Iterable[Socket]) -> list[tuple[tuple[int, ...], tuple[Socket, ...]]]:
    """Processes that share a socket, directly or through others, with their sockets. Connections come first."""
    components: dict[int, tuple[set[int], list[Socket]]] = {}
    for socket in sockets:
        pids, members = components.setdefault(socket.pids[0], ({socket.pids[0]}, []))
        members.append(socket)
        for pid in set(socket.pids) - pids:
            if pid not in pids:
                other_pids, other_members = components.get(pid, ({pid}, []))
                pids |= other_pids
                members += other_members
                components.update(dict.fromkeys(other_pids, (pids, members)))
    distinct = {id(pids): (pids, members) for pids, members in components.values()}.values()
    groups = [(tuple(sorted(pids)), tuple(members)) for pids, members in distinct]
    return sorted(groups, key=lambda found: (all(each.protocol == "udp" for each in found[1]), found[0]))


def _guest_obstacle(inventory: Inventory, settings: VmSettings, host_flags: Collection[str], remote: bool) -> str:
    if settings.copies == "off":
        return "copies are off for this VM"
    if settings.copies == "auto" and not remote and set(settings.owners) - {"root", "@root"}:
        return 'a VM with a non-root owner gets no copies on its host until the operator sets copies = "on"'
    return inventory.copy_obstacle or cpu_obstacle(inventory.cpu_flags, host_flags)


def _obstacle(
    members: list[Process],
    sockets: Sequence[Socket],
    firewall: Firewall,
    sharers: Counter[Endpoint],
    settings: VmSettings,
) -> str:
    obstacles = [*(process.obstacle for process in members), *(socket.obstacle for socket in sockets)]
    if any(obstacles) or not members:
        return next(filter(None, obstacles), "its process has ended")
    for rule, pattern in (rule_for(settings, process.name, process.unit) for process in members):
        if rule in ("guard", "ignore"):
            return f"it matches {pattern!r} in {rule}_processes"
    if _DHCP_CLIENT_PORTS.issuperset(_ports(sockets)):
        return "it is a DHCP client, which has nothing to answer"
    if (size := sum(process.private_bytes for process in members)) > settings.copy_max_bytes:
        return f"its {size // MIB} MiB of memory are more than copy_max ({settings.copy_max_bytes // MIB} MiB)"
    if sum({file.key: file.size_bytes for process in members for file in process.files}.values()) > BYTES_PER_VM // 2:
        return "the files that it maps are too large to send"
    if len(sockets) > _MOST_SOCKETS:
        return f"it has more than {_MOST_SOCKETS} connections"
    if firewall.filters and any(socket.protocol == "udp" for socket in sockets):
        return "the guest has a firewall, which must judge each datagram to its UDP port"
    if any(count < sharers[port] for port, count in _unconnected_udp(sockets).items()):
        return "it shares its UDP port with another process"
    return ""


def _device_obstacle(sockets: Iterable[Socket], interfaces: Iterable[Interface]) -> str:
    """In the sink a socket receives on all of them."""
    devices = {each.device for each in sockets if each.protocol == "udp" and each.device}
    is_shut = any(interface.name != device for interface in interfaces for device in devices)
    return "its UDP port is open on one interface only" if is_shut else ""


def _unconnected_udp(sockets: Iterable[Socket]) -> Counter[Endpoint]:
    return Counter(each.local for each in sockets if each.protocol == "udp" and not each.peer)


def _ports(sockets: Iterable[Socket]) -> tuple[str, ...]:
    return tuple(f"{protocol}/{port}" for protocol, port in sorted({(s.protocol, s.local.port) for s in sockets}))


def _listeners(
    sockets: Iterable[Socket], processes: dict[int, Process], covered: Collection[int], settings: VmSettings
) -> list[GatewayStatus]:
    """The gateways that need no copy, one for each program."""
    by_name: dict[tuple[str, str], list[Socket]] = {}
    for socket in sockets:
        pids = [pid for pid in socket.pids if pid in processes and pid not in covered]
        if pids:
            reason = "it only listens; a new connection wakes the VM"
            if 1 in pids:
                reason = "systemd listens on the port for socket activation, and PID 1 is never copied"
            elif socket.state != "listening":
                reason = (
                    "its peer is an ignored source" if _is_ignored(socket, settings) else "its connection is closing"
                )
            by_name.setdefault((processes[pids[0]].name, reason), []).append(socket)
        elif not socket.pids and socket.state in ("listening", "bound"):
            by_name.setdefault(("kernel", "only the kernel holds its socket"), []).append(socket)
    return [
        GatewayStatus(name, "guard", reason, tuple(sorted({pid for s in found for pid in s.pids})), _ports(found))
        for (name, reason), found in by_name.items()
    ]
