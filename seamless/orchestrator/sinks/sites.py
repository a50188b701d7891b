"""Where a VM's sink can run: on this host, or on a sink server."""

from collections.abc import Callable, Collection
from typing import Protocol, TypeVar

from seamless.linux import procfs
from seamless.network.taps import open_sink_tap
from seamless.network.wires import TapWire, Wire
from seamless.protocol.errors import SeamlessError
from seamless.protocol.inventory import Interface
from seamless.protocol.state import MappedFile, Update
from seamless.sink.container import Sink
from seamless.sink.file_cache import Reader
from seamless.sink.host import Restoration, SinkHost

T = TypeVar("T")


class Site(Protocol):
    """Methods raise `SeamlessError`, apart from `trouble` and `resident_bytes`."""

    @property
    def server(self) -> str:
        """Its SSH address; empty for this host."""

    def check(self) -> None:
        """Raise `Refused` unless it can start a sink."""

    def cpu_flags(self) -> Collection[str]: ...

    def takes_drafts(self) -> bool: ...

    def start(self, name: str, memory_bytes: int) -> Sink: ...

    def wire(self, sink: Sink, interface: Interface) -> Wire:
        """Give the sink the guest's interface, unless it has it."""

    def send_file(self, vm_uuid: str, file: MappedFile, read: Reader) -> None: ...

    def restore(self, job: Restoration, read: Reader, catch_up: Callable[[], Update]) -> None: ...

    def ask_tracer(self, request: object, reply: type[T]) -> T: ...

    def trouble(self, sink: Sink) -> str:
        """Why the sink can no longer be relied on. Cheap enough for every second."""

    def resident_bytes(self, sink: Sink) -> int:
        """What the sink costs this host."""

    def remove(self, name: str) -> None: ...


class LocalSite:
    server = ""

    def __init__(self, sink_host: SinkHost) -> None:
        self.sink_host = sink_host

    def check(self) -> None:
        self.sink_host.containers.check()

    def cpu_flags(self) -> Collection[str]:
        return procfs.cpu_flags()

    def takes_drafts(self) -> bool:
        return True

    def start(self, name: str, memory_bytes: int) -> Sink:
        return self.sink_host.containers.start(name, memory_bytes)

    def wire(self, sink: Sink, interface: Interface) -> Wire:
        if not sink.is_alive():
            raise SeamlessError("the container for its copies ended")
        return TapWire(open_sink_tap(sink.network, interface))

    def send_file(self, vm_uuid: str, file: MappedFile, read: Reader) -> None:
        self.sink_host.files.obtain(vm_uuid, file, read)

    def restore(self, job: Restoration, read: Reader, catch_up: Callable[[], Update]) -> None:
        self.sink_host.restore(job, read, catch_up)

    def ask_tracer(self, request: object, reply: type[T]) -> T:
        return self.sink_host.tracer.call(request, reply)

    def trouble(self, sink: Sink) -> str:
        if not sink.is_alive():
            return "the container for its copies ended"
        # When dockerd comes back, it ends the sinks that it finds.
        return "" if self.sink_host.containers.is_listening() else "dockerd ended"

    def resident_bytes(self, sink: Sink) -> int:
        return sink.resident_bytes()

    def remove(self, name: str) -> None:
        self.sink_host.remove(name)
