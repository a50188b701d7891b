"""The host's services, which all its VMs share."""

from collections.abc import Callable
from dataclasses import dataclass

from seamless.config.settings import DaemonSettings
from seamless.hypervisor.machine import Hardware
from seamless.network.diversion import Diversion
from seamless.network.linux_bridge import BridgeDiversion
from seamless.network.open_vswitch import OpenVswitchDiversion
from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.sinks.placing import Sites
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal
from seamless.protocol.api import WakeReport
from seamless.sink.host import SinkHost


@dataclass(frozen=True)
class Host:
    settings: DaemonSettings
    journal: Journal
    events: Events
    sink_host: SinkHost
    sites: Sites
    admission: Admission
    on_parked: Callable[[str, dict[str, float], int], None]  # the VM, the phases and the bytes freed
    on_woke: Callable[[str, WakeReport, float], None]  # and for how many seconds it was parked
    on_failure: Callable[[str, str], None]  # the VM, and "park" or "wake"

    def diversions(self, hardware: Hardware) -> list[Diversion]:
        return [
            OpenVswitchDiversion(nic, hardware.uuid, self.settings.ovs_run_dir, self.settings.openflow_socket)
            if nic.open_vswitch
            else BridgeDiversion(nic, hardware.uuid)
            for nic in hardware.nics
        ]
