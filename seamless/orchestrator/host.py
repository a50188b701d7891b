"""The host's services, which all its VMs share."""

from collections.abc import Callable
from dataclasses import dataclass

from seamless.network.diversion import Diversion
from seamless.network.linux_bridge import BridgeDiversion
from seamless.network.open_vswitch import OpenVswitchDiversion
from seamless.orchestrator.admission import Admission
from seamless.orchestrator.events import Events
from seamless.orchestrator.journal import Journal
from seamless.orchestrator.settings import DaemonSettings
from seamless.orchestrator.sink_servers.placing import Sites
from seamless.protocol.api import WakeReport
from seamless.sink.bay import Bay
from seamless.swap_suspend.machine import Hardware


@dataclass(frozen=True)
class Host:
    settings: DaemonSettings
    journal: Journal
    events: Events
    bay: Bay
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
