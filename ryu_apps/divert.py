"""Divert a VM's port to the gate, which holds its packets, and release it again. The same under Ryu and embedded."""

from __future__ import annotations

import socket
from typing import Any

from ryu_apps import rules
from ryu_apps.framework import ofp, parser
from ryu_apps.rules import Capture, Change, Diversion, Hush, Mute, Teach
from ryu_apps.switch import Switch


def perform(link: socket.socket, action: str, ports: Diversion) -> str:
    """Act on the bridge that `link` is newly connected to. Only `check` has an answer: the obstacle, if any."""
    switch = Switch(link)
    if action == "check":
        return _obstacle(switch, ports.vm_port)
    listing = switch.ask(parser.OFPPortDescStatsRequest(switch, 0))
    macs = {port.port_no: port.hw_addr for reply in listing for port in reply.body}
    for change in rules.CHANGES[action](ports):
        # A port that has gone, with its VM, leaves only its flow to be removed.
        if isinstance(change, Capture) or change.port in macs:
            switch.ask(_message(switch, change, macs))
    return ""


def count_captures(switch: Switch) -> int:
    return _count(switch, cookie_mask=rules.COOKIE_MASK)


def _count(switch: Switch, out_port: int = ofp.OFPP_ANY, cookie_mask: int = 0, **match: int) -> int:
    request = parser.OFPAggregateStatsRequest(
        switch, 0, ofp.OFPTT_ALL, out_port, ofp.OFPG_ANY, rules.COOKIE, cookie_mask, parser.OFPMatch(**match)
    )
    return int(switch.ask(request)[0].body.flow_count)


def _obstacle(switch: Switch, vm_port: int) -> str:
    """Why the bridge's own flows would not treat the gate as they treat the VM, or nothing."""
    ours = _count(switch, cookie_mask=rules.COOKIE_MASK, in_port=vm_port)
    if _count(switch, out_port=vm_port) or _count(switch, in_port=vm_port) > ours:
        return f"its flows name the VM's port ({vm_port}); match on the VM's MAC address instead"
    return "" if _count(switch, out_port=ofp.OFPP_NORMAL) else "none of its flows has the action NORMAL"


def _message(switch: Switch, change: Change, macs: dict[int, str]) -> Any:
    if isinstance(change, Mute):
        config = ofp.OFPPC_NO_FWD if change.muted else 0
        return parser.OFPPortMod(switch, change.port, macs[change.port], config, ofp.OFPPC_NO_FWD, 0)
    if isinstance(change, Hush):
        config = ofp.OFPPC_NO_PACKET_IN if change.hushed else 0
        return parser.OFPPortMod(switch, change.port, macs[change.port], config, ofp.OFPPC_NO_PACKET_IN, 0)
    if isinstance(change, Teach):
        normal = [parser.OFPActionOutput(ofp.OFPP_NORMAL)]
        return parser.OFPPacketOut(switch, ofp.OFP_NO_BUFFER, change.port, normal, change.frame)
    output = parser.OFPInstructionActions(ofp.OFPIT_APPLY_ACTIONS, [parser.OFPActionOutput(change.out_port)])
    return parser.OFPFlowMod(
        switch,
        cookie=rules.COOKIE | change.out_port,
        cookie_mask=2**64 - 1,
        command=ofp.OFPFC_ADD if change.present else ofp.OFPFC_DELETE,
        priority=rules.TOP_PRIORITY,
        out_port=ofp.OFPP_ANY,
        out_group=ofp.OFPG_ANY,
        match=parser.OFPMatch(in_port=change.in_port) if change.present else parser.OFPMatch(),
        instructions=[output] if change.present else [],
    )
