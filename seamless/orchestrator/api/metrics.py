"""Prometheus metrics. docs/reference/metrics.md lists them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, Counter, Histogram, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from seamless.orchestrator.api.metrics_access import Readers
from seamless.orchestrator.api.operations import Operations
from seamless.orchestrator.cycle.strategies import STEPS
from seamless.orchestrator.cycle.wake import PHASES
from seamless.protocol.api import VmStatus, WakeReport
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.text import printable

log = logging.getLogger(__name__)

_WAKE_KINDS = ("request", "traffic", "copy", "timer", "upkeep", "failure", "outside")
_PARK_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_WAKE_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2.5, 5, 10, 30)


class Metrics:
    """The histograms have no `vm` label, which would multiply their series by the number of VMs."""

    def __init__(self, service: Operations) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_VmGauges(service, self._begin_counting))  # first, so that its scrape has the counters
        self._server: WSGIServer | None = None
        self._park = self._histogram("park_seconds", "Length of a park.", _PARK_BUCKETS)
        self._park_phase = self._histogram("park_phase_seconds", "Length of a park's step.", _PARK_BUCKETS, "phase")
        self._wake = self._histogram("wake_seconds", "From a wake's trigger until the VM can answer.", _WAKE_BUCKETS)
        self._wake_phase = self._histogram("wake_phase_seconds", "Length of a wake's step.", _WAKE_BUCKETS, "phase")
        self._parks = self._counter("parks_total", "Completed parks.", "vm")
        self._freed = self._counter("freed_bytes_total", "Memory that parks gave back to the host.", "vm")
        self._wakes = self._counter("wakes_total", "Completed wakes, by the kind of their cause.", "vm", "kind")
        self._failures = self._counter("failures_total", "Operations that failed.", "vm", "operation")
        for histogram, phases in ((self._park_phase, STEPS), (self._wake_phase, PHASES)):
            for phase in phases:
                histogram.labels(phase)

    def _begin_counting(self, vm: str) -> None:
        """`increase()` would miss the first event of a counter that had never been 0."""
        self._parks.labels(vm)
        self._freed.labels(vm)
        for kind in _WAKE_KINDS:
            self._wakes.labels(vm, kind)
        for operation in ("park", "wake"):
            self._failures.labels(vm, operation)

    def observe_park(self, vm: str, phases: Mapping[str, float], freed_bytes: int) -> None:
        """The phases follow one another, so their sum is the park's length."""
        self._parks.labels(printable(vm)).inc()
        self._freed.labels(printable(vm)).inc(max(freed_bytes, 0))
        self._park.observe(sum(phases.values()))
        for phase, seconds in phases.items():
            self._park_phase.labels(printable(phase)).observe(seconds)

    def observe_wake(self, vm: str, report: WakeReport) -> None:
        """The cause itself is no label: a guest or a peer chooses its words."""
        self._wakes.labels(printable(vm), printable(report.kind)).inc()
        self._wake.observe(report.seconds)
        for phase, seconds in report.phases.items():
            self._wake_phase.labels(printable(phase)).observe(seconds)

    def observe_failure(self, vm: str, operation: str) -> None:
        self._failures.labels(printable(vm), printable(operation)).inc()

    def serve(self, listen: str) -> int:
        """Serve on `host:port` or `[host]:port`, in the background, and return the port.

        A second call moves the server. If that fails, the first one stays.
        """
        host, _, port = listen.rpartition(":")
        try:
            server, _thread = start_http_server(int(port), host.strip("[]"), self.registry)
        except (OSError, ValueError, OverflowError) as error:
            raise Refused(f"cannot serve metrics on {listen}: {error}; change metrics_listen") from error
        server.verify_request = Readers().admit  # type: ignore[method-assign, assignment]
        server.handle_error = _note_failure  # type: ignore[method-assign, assignment]
        self.close()
        self._server = server
        return server.server_port

    def close(self) -> None:
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, namespace="seamless", buckets=buckets, registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="seamless", registry=self.registry)


def _note_failure(_request: object, client: object) -> None:
    log.debug("%s did not get its metrics", client, exc_info=True)


class _VmGauges(Collector):
    def __init__(self, service: Operations, on_vm: Callable[[str], None]) -> None:
        self._service, self._on_vm = service, on_vm

    def collect(self) -> Iterator[GaugeMetricFamily]:
        statuses = list(self._statuses())
        for vm in statuses:
            self._on_vm(printable(vm.name))
        for name, meaning, values in (
            (
                "parked",
                "1 while the VM is parked and does not run.",
                [vm.state == "parked" and not vm.is_squeezed for vm in statuses],
            ),
            ("squeezed", "1 while the VM is parked and runs on.", [vm.is_squeezed for vm in statuses]),
            ("failed", "1 while the VM has not come back from a park.", [vm.state == "failed" for vm in statuses]),
            ("memory_bytes", "The VM's size.", [vm.memory_bytes for vm in statuses]),
            ("resident_bytes", "What the VM and its sink cost the host.", [vm.resident_bytes for vm in statuses]),
            ("freed_bytes", "The saving: RAM that the VM's park gives back.", [vm.freed_bytes for vm in statuses]),
            (
                "saved_bytes",
                "The same, with memory that was not in RAM before the park.",
                [vm.saved_bytes for vm in statuses],
            ),
        ):
            family = GaugeMetricFamily(f"seamless_vm_{name}", meaning, labels=["vm"])
            for vm, value in zip(statuses, values, strict=True):
                family.add_metric([printable(vm.name)], float(value))
            yield family
        shared_bytes = max((vm.shared_bytes for vm in statuses), default=0)
        yield GaugeMetricFamily("seamless_shared_bytes", "RAM that serves all parked VMs.", shared_bytes)

    def _statuses(self) -> Iterator[VmStatus]:
        """The counters matter most when libvirt is in trouble, so its errors must not fail the scrape."""
        try:
            names = self._service.names()
        except SeamlessError as error:
            log.warning("the metrics lack the VMs: %s", error)
            return
        for name in names:
            try:
                yield self._service.status(name)
            except SeamlessError as error:
                log.debug("left out of the metrics: %s", error, extra={"vm": name})
