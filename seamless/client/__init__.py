"""The Python client of the SEaMLESS daemon. docs/reference/api.md is its reference.

from seamless.client import Client

with Client() as client:
    print(client.park("vm1").saved_bytes)
"""

from seamless.client.calls import Client
from seamless.client.links import Unreachable
from seamless.protocol.api import (
    Drained,
    Event,
    Explanation,
    Finding,
    FleetHost,
    FleetStatus,
    FleetVm,
    GatewayStatus,
    Move,
    Period,
    Policy,
    Progress,
    Report,
    Tally,
    Unparked,
    Upgraded,
    VmReport,
    VmStatus,
    WakeReport,
)
from seamless.protocol.errors import BadMessage, Refused, RolledBack, SeamlessError, UnknownVm

__all__ = [
    "BadMessage",
    "Client",
    "Drained",
    "Event",
    "Explanation",
    "Finding",
    "FleetHost",
    "FleetStatus",
    "FleetVm",
    "GatewayStatus",
    "Move",
    "Period",
    "Policy",
    "Progress",
    "Refused",
    "Report",
    "RolledBack",
    "SeamlessError",
    "Tally",
    "UnknownVm",
    "Unparked",
    "Unreachable",
    "Upgraded",
    "VmReport",
    "VmStatus",
    "WakeReport",
]
