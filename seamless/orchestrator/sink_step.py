"""The step of a park that finds a place for the sink, starts it there and sends it the gateways' files."""

import contextlib
import time

from seamless.config.settings import MIB
from seamless.orchestrator.guest.vetting import discover
from seamless.orchestrator.parking import Parking
from seamless.orchestrator.sinks import copies
from seamless.orchestrator.sinks.choose import Choice
from seamless.protocol.errors import SeamlessError
from seamless.protocol.inventory import Inventory

_SINK_BASE_BYTES = 64 * MIB
_FILES_SECONDS = 60


def start(parking: Parking) -> None:
    inventory = discover(parking.agent)
    choice = _place(parking, inventory)
    wanted = {pid for group in choice.groups for pid in group.pids}
    deadline = time.monotonic() + _FILES_SECONDS
    for file in (file for process in inventory.processes if process.pid in wanted for file in process.files):
        parking.proceed()
        if time.monotonic() > deadline:
            break
        with contextlib.suppress(SeamlessError, OSError):  # It is tried again at the checkpoint, which can say why.
            copies.send_file(parking, file, deadline)


def _place(parking: Parking, inventory: Inventory) -> Choice:
    sites, passed_over = parking.host.sites.ranked(parking.settings.sink_servers)
    for site in sites[:-1]:
        try:
            return _start_at(parking, site.server, inventory)
        except SeamlessError as error:
            passed_over[site.server] = str(error)
            parking.unwire_sink()
            with contextlib.suppress(SeamlessError):  # Its lease will run out.
                remove(parking)
    if passed_over:
        reasons = "; ".join(f"{server}: {reason}" for server, reason in passed_over.items())
        parking.event("local_sink", f"its sink runs on this host, as no sink server took it ({reasons})")
    return _start_at(parking, "", inventory)


def _start_at(parking: Parking, server: str, inventory: Inventory) -> Choice:
    parking.update(sink_server=server, sink=None)
    choice = parking.choose(inventory)
    # A copy that outgrows this is killed, and its VM wakes.
    limit_bytes = _SINK_BASE_BYTES + parking.settings.copy_max_bytes * len(choice.groups) * 2
    parking.update(sink=parking.site.start(parking.record.sink_name, limit_bytes), interfaces=choice.interfaces)
    parking.wire_sink()
    return choice


def remove(parking: Parking) -> None:
    parking.site.remove(parking.record.sink_name)
