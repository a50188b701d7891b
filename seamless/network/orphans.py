"""Remove the gates' taps, ports and flows whose parks are forgotten and whose VMs have gone."""

import socket
from collections.abc import Collection
from pathlib import Path

from seamless.linux.programs import run
from seamless.network import taps
from seamless.network.diversion import TAP_PREFIXES
from seamless.network.open_vswitch import OpenVswitchDiversion
from seamless.protocol.nic import Nic


def remove_all_but(outer_names: Collection[str], ovs_run_dir: Path) -> None:
    outer_prefix, inner_prefix = TAP_PREFIXES
    for _, outer in socket.if_nameindex():
        if outer.startswith(outer_prefix) and outer not in outer_names:
            inner = inner_prefix + outer.removeprefix(outer_prefix)
            if bridge := _bridge_of(outer, ovs_run_dir):
                diversion = OpenVswitchDiversion(Nic("00:00:00:00:00:00", inner, bridge, True), "", ovs_run_dir)
                diversion.outer_name, diversion.inner_name = outer, inner
                diversion.outlive_tap(lambda: None)
                diversion.close()
            for name in (inner, outer):
                taps.delete_link(name)


def _bridge_of(port: str, ovs_run_dir: Path) -> str:
    if not (ovs_run_dir / "db.sock").exists():
        return ""
    vsctl = ("ovs-vsctl", f"--db=unix:{ovs_run_dir}/db.sock", "--timeout=10")
    is_port = run(*vsctl, "--if-exists", "get", "port", port, "name").strip()
    return is_port and run(*vsctl, "port-to-br", port).strip()
