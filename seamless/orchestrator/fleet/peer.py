"""Another host's daemon, reached over SSH with this daemon's own key."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from seamless.client import Client
from seamless.client.links import SshLink, Unreachable
from seamless.protocol.api import FleetHost
from seamless.protocol.codec import from_plain, to_plain
from seamless.protocol.errors import BadMessage, SeamlessError
from seamless.protocol.peers import Arrival, Landing, Requester
from seamless.ssh import Identity


class Peer(Client):
    """Every request names who asked, which also keeps the far daemon from passing it on."""

    def __init__(self, host: FleetHost, identity: Identity, requester: Requester, silence_seconds: float) -> None:
        self._link = SshLink(host.address, identity, silence_seconds)
        self._name = host.name
        self._requester = requester

    @contextmanager
    def receive(self, vm: str, arrival: Arrival) -> Iterator[Landing]:
        """The peer keeps room for the VM until the block ends."""
        with closing(self._replies("receive", vm=vm, arrival=to_plain(arrival))) as replies:
            held = next((reply["held"] for reply in replies if "held" in reply), None)
            if held is None:
                raise BadMessage(f"{self._name} did not confirm that it takes the VM")
            yield from_plain(Landing, held)

    def _replies(self, op: str, **arguments: object) -> Generator[dict[str, Any], None, None]:
        try:
            yield from super()._replies(op, requester=to_plain(self._requester), **arguments)
        except Unreachable as error:  # To a client, that kind means that its own daemon is away.
            raise SeamlessError(f"the fleet's host {self._name} does not answer: {error}") from error
