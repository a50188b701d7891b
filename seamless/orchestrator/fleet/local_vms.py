"""This host's VMs as the directory should show them."""

import contextlib
import time

from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Entry, Registry
from seamless.orchestrator.vms.reports import Reports
from seamless.protocol.api import FleetVm
from seamless.protocol.errors import SeamlessError

_MEASURE_SECONDS = 60  # The sizes of a VM whose state stays the same are read only this often.


class LocalVms:
    def __init__(self, host: str, registry: Registry, policies: Policies, reports: Reports) -> None:
        self._host, self._registry, self._policies, self._reports = host, registry, policies, reports
        self._vms: dict[str, FleetVm] = {}
        self._measure_at = 0.0

    def take(self) -> dict[str, FleetVm]:
        with contextlib.suppress(SeamlessError):  # libvirtd is away, and the VMs have not changed for that.
            self._registry.catch_up()
        if measuring := time.monotonic() >= self._measure_at:
            self._measure_at = time.monotonic() + _MEASURE_SECONDS
        shown = (self._show(entry, measuring) for entry in self._registry.last_known())
        self._vms = {vm.name: vm for vm in shown if vm}
        return self._vms

    def _show(self, entry: Entry, measuring: bool) -> FleetVm | None:
        shown, owners = self._vms.get(entry.vm.name), self._policies.settings(entry.vm).owners
        if measuring or not shown or (shown.state, shown.owners) != (entry.state, owners):
            with contextlib.suppress(SeamlessError):
                now = self._reports.status(entry)
                shown = FleetVm(
                    now.name,
                    self._host,
                    now.state,
                    now.memory_bytes,
                    now.resident_bytes,
                    now.saved_bytes,
                    owners,
                    now.freed_bytes,
                )
        return shown
