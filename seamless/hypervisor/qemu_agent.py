"""qemu-guest-agent, through those of libvirt's calls that do not taint a domain."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

import libvirt

from seamless.protocol.caller import NoAnswer
from seamless.protocol.errors import SeamlessError
from seamless.protocol.patience import Patience

T = TypeVar("T")
_ANSWER_SECONDS = 8  # libvirt itself waits 5 s for an agent's first word, and then without end.
_MOST_ENTRIES = 64


class LibvirtQemuAgent:
    """It has a connection of its own, as libvirtd serves only five requests of one at a time."""

    def __init__(self, uri: str, uuid: str, turn: threading.Lock) -> None:
        """`turn` is the VM's, so that an agent that hangs holds up one of libvirtd's workers at most."""
        self._uri, self._uuid, self._turn = uri, uuid, turn
        self._domain: libvirt.virDomain | None = None

    def _ask(self, doing: str, request: Callable[[libvirt.virDomain], T]) -> T:
        def ask() -> T:
            try:
                if not self._domain or not self._domain.connect().isAlive():
                    self._domain = libvirt.open(self._uri).lookupByUUIDString(self._uuid)
                return request(self._domain)
            except libvirt.libvirtError as error:
                raise SeamlessError(f"qemu-guest-agent could not {doing}: {error}") from error
            finally:
                self._turn.release()

        if not self._turn.acquire(timeout=1):
            raise NoAnswer("qemu-guest-agent has yet to answer an earlier request")
        try:
            return Patience(_ANSWER_SECONDS).call(ask)
        except TimeoutError as error:
            raise NoAnswer(f"qemu-guest-agent gave {error}") from None

    def addresses(self) -> list[tuple[str, str]]:
        source = libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_AGENT
        found = self._ask("get the addresses", lambda domain: domain.interfaceAddresses(source)).values()
        return [(each["hwaddr"] or "", entry["addr"]) for each in found for entry in each["addrs"] or ()][
            :_MOST_ENTRIES
        ]

    def users(self) -> list[str]:
        found = self._ask("get the logins", lambda domain: domain.guestInfo(libvirt.VIR_DOMAIN_GUEST_INFO_USERS))
        return [str(value) for key, value in found.items() if key.endswith(".name")][:_MOST_ENTRIES]

    def lag_seconds(self) -> float:
        asked_at, told = time.time(), self._ask("get the time", lambda domain: domain.getTime())
        read_at = float(told["seconds"] + told["nseconds"] / 10**9)
        return min(max(read_at, asked_at), time.time()) - read_at

    def set_clock(self) -> None:
        """Without a value it would read the guest's RTC."""

        def set_time(domain: libvirt.virDomain) -> None:
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            domain.setTime({"seconds": seconds, "nseconds": nanoseconds})

        self._ask("set the time", set_time)
