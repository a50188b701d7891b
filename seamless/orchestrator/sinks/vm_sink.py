"""The sink of one park, wherever it runs, and the wires to it."""

from collections.abc import Iterable

from seamless.network.wires import Wire
from seamless.orchestrator.sinks.placing import Sites
from seamless.orchestrator.sinks.sites import Site
from seamless.orchestrator.store.park_log import ParkLog
from seamless.protocol.inventory import Interface
from seamless.sink.container import Sink


class VmSink:
    def __init__(self, sites: Sites, log: ParkLog) -> None:
        self.sites, self._log = sites, log
        self.wires: dict[str, Wire] = {}  # by the MAC address of the NIC

    @property
    def site(self) -> Site:
        return self.sites.of(self._log.record)

    def wire(self, sink: Sink, interfaces: Iterable[Interface]) -> None:
        for interface in interfaces:
            self.wires[interface.mac] = self.site.wire(sink, interface)

    def unwire(self) -> None:
        while self.wires:
            self.wires.popitem()[1].close()

    def resident_bytes(self) -> int:
        sink = self._log.record.sink
        return self.site.resident_bytes(sink) if sink else 0

    def trouble(self) -> str:
        record = self._log.record
        if not record.sink:
            return "the container for its copies ended" if record.groups else ""
        if trouble := self.site.trouble(record.sink):
            return trouble
        is_cut = [wire.is_cut() for wire in self.wires.values()]
        return f"the link to its sink server {record.sink_server} was lost" if any(is_cut) else ""
