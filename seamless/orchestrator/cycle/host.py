"""What a cycle uses of the host, and whom it tells about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from seamless.config.settings import DaemonSettings, VmSettings
from seamless.hypervisor.machine import Hardware
from seamless.linux.file_watch import FileWatch
from seamless.network.diversion import Diversion
from seamless.network.linux_bridge import BridgeDiversion
from seamless.network.open_vswitch import OpenVswitchDiversion
from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.idle.rounds import Wake
from seamless.orchestrator.sinks.placing import Sites
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal
from seamless.protocol.api import WakeReport
from seamless.service.workers import Workers


@dataclass(frozen=True)
class Host:
    settings: DaemonSettings
    journal: Journal
    events: Events
    sites: Sites
    admission: Admission
    workers: Workers
    on_change: Callable[[], None]  # The hypervisor's state of a VM may have changed.
    on_parked: Callable[[str, dict[str, float], int], None]  # the VM, the phases and the bytes freed
    on_woke: Callable[[str, WakeReport, Wake, int], None]  # and the bytes that it needs
    on_failure: Callable[[str, str], None]  # the VM, and "park" or "wake"
    files: FileWatch
    vm_settings: Callable[[str], VmSettings]  # as they are now, by UUID. Never raises.

    @property
    def saved_folder(self) -> Path:
        return self.settings.state_dir / "saved"

    def diversions(self, hardware: Hardware) -> list[Diversion]:
        return [
            OpenVswitchDiversion(nic, hardware.uuid, self.settings.ovs_run_dir, self.settings.openflow_socket)
            if nic.open_vswitch
            else BridgeDiversion(nic, hardware.uuid)
            for nic in hardware.nics
        ]
