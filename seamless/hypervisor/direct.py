"""libvirt for the commands that work without the daemon: `doctor`, `agent install` and the lab."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import libvirt
import libvirt_qemu

from seamless.hypervisor import channel
from seamless.protocol.errors import Refused, SeamlessError

_AGENT_SECONDS = 60
_ADDRESS_SOURCES = (
    libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_LEASE,
    libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_ARP,
    libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_AGENT,
)


@contextlib.contextmanager
def connect(uri: str) -> Iterator[libvirt.virConnect]:
    """libvirt's errors, in the block too, become a `SeamlessError`."""
    libvirt.registerErrorHandler(lambda *_: None, None)  # It would also print each error that it raises.
    try:
        with contextlib.closing(libvirt.open(uri)) as connection:
            yield connection
    except libvirt.libvirtError as error:
        raise SeamlessError(f"libvirt at {uri} failed: {error}") from error


def survey(uri: str) -> tuple[str, list[int]]:
    """libvirt's version, and the size of each running VM in bytes."""
    with connect(uri) as connection:
        major, rest = divmod(connection.getLibVersion(), 1_000_000)
        domains = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
        return f"{major}.{rest // 1000}", [each.maxMemory() << 10 for each in domains]


class Definition:
    """A VM that is to get the agent, or to lose it."""

    def __init__(self, domain: libvirt.virDomain) -> None:
        self._domain = domain
        self.name: str = domain.name()
        self.is_active, self.is_persistent = bool(domain.isActive()), bool(domain.isPersistent())
        self.is_paused: bool = domain.state()[0] == libvirt.VIR_DOMAIN_PAUSED

    def identities(self) -> list[str]:
        """Its UUID and MAC addresses."""
        macs = ElementTree.fromstring(self._domain.XMLDesc(0)).iterfind("devices/interface/mac")
        return [self._domain.UUIDString(), *(mac.get("address", "") for mac in macs)]

    def address(self) -> str | None:
        for source in _ADDRESS_SOURCES:
            with contextlib.suppress(libvirt.libvirtError):
                for interface in self._domain.interfaceAddresses(source).values():
                    for entry in interface["addrs"] or ():
                        if entry["type"] == libvirt.VIR_IP_ADDR_TYPE_IPV4 and not entry["addr"].startswith("127."):
                            return str(entry["addr"])
        return None

    def ask_qemu_agent(self, command: str, **arguments: object) -> Any:
        """Raises `SeamlessError`. libvirt marks the domain as tainted by this, until it is next shut down."""
        try:
            request = json.dumps({"execute": command, "arguments": arguments})
            return json.loads(libvirt_qemu.qemuAgentCommand(self._domain, request, _AGENT_SECONDS, 0))["return"]
        except (libvirt.libvirtError, ValueError, KeyError) as error:
            raise SeamlessError(str(error)) from None

    def add_channel(self) -> tuple[bool, str | None]:
        return channel.add_channel(self._domain)

    def remove_channel(self) -> tuple[bool, str | None]:
        return channel.remove_channel(self._domain)


@contextlib.contextmanager
def definition(uri: str, vm: str) -> Iterator[Definition]:
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(connect(uri))
        except SeamlessError as error:
            raise Refused(
                f"cannot reach libvirt at {uri}: {error.__cause__}; run this as root on the VM's host"
            ) from None
        try:
            yield Definition(connection.lookupByName(vm))
        except libvirt.libvirtError as error:
            if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
                raise Refused(f"libvirt at {uri} has no VM named {vm!r}; `virsh list --all` lists them") from None
            raise SeamlessError(f"libvirt did not change {vm}: {error}; check it with `virsh edit {vm}`") from None
