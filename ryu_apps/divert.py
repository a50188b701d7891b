"""The OpenFlow 1.3 app that diverts a VM's port to the gate, which holds its packets, and releases it again.

It connects to each bridge's management socket. That changes no controller setting, which would clear the bridge's
flows, and opens no TCP port.
"""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from typing import Any

from os_ken.base.app_manager import AppManager, OSKenApp
from os_ken.controller import controller, ofp_event, ofp_handler
from os_ken.controller.handler import MAIN_DISPATCHER, set_ev_cls
from os_ken.ofproto import ofproto_v1_3 as ofp
from os_ken.ofproto import ofproto_v1_3_parser as parser

from ryu_apps import rules
from ryu_apps.rules import Capture, Diversion, Mute, Teach

_ANSWER_SECONDS = 5


class SwitchError(Exception):
    pass


class _ManagementSocket(socket.socket):
    def setsockopt(self, *_: Any) -> None:
        """os-ken sets TCP_NODELAY, which a unix socket has not."""


class _Datapath(controller.Datapath):  # type: ignore[misc]
    def _recv_loop(self) -> None:
        """os-ken cannot kill its sending thread, and would wait for it for ever once the switch has gone."""
        try:
            super()._recv_loop()
        finally:
            self.send(b"", close_socket=True)


class DivertApp(OSKenApp):  # type: ignore[misc]
    """A bridge is named by the path of its management socket. The methods block, and may be called from any thread."""

    OFP_VERSIONS = (ofp.OFP_VERSION,)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lock = threading.RLock()
        self._replies: queue.Queue[Any] = queue.Queue()
        self._datapaths: dict[str, Any] = {}
        self._diverted: dict[tuple[str, int], Diversion] = {}

    @set_ev_cls(  # type: ignore[untyped-decorator]
        [
            ofp_event.EventOFPBarrierReply,
            ofp_event.EventOFPErrorMsg,
            ofp_event.EventOFPAggregateStatsReply,
            ofp_event.EventOFPPortDescStatsReply,
        ],
        MAIN_DISPATCHER,
    )
    def _on_reply(self, event: Any) -> None:
        self._replies.put(event.msg)

    def divert(self, bridge: str, ports: Diversion) -> None:
        with self._lock:
            self._diverted[bridge, ports.outer_port] = ports
            self._apply(bridge, rules.divert(ports))

    def release(self, bridge: str, ports: Diversion) -> None:
        with self._lock:
            self._diverted.pop((bridge, ports.outer_port), None)
            self._apply(bridge, rules.release(ports))

    def forget(self, bridge: str, ports: Diversion) -> None:
        """Remove the flow of a VM's port that is about to go. The VM's address stays on the outer port."""
        with self._lock:
            self._diverted.pop((bridge, ports.outer_port), None)
            self._apply(bridge, [Capture(ports.vm_port, ports.inner_port, present=False)])

    def obstacle(self, bridge: str, vm_port: int) -> str:
        """Why the bridge's own flows would not treat the gate as they treat the VM, or nothing."""

        def count(out_port: int = ofp.OFPP_ANY, cookie_mask: int = 0, **match: int) -> int:
            datapath, wanted = self._datapath(bridge), parser.OFPMatch(**match)
            request = parser.OFPAggregateStatsRequest(
                datapath, 0, ofp.OFPTT_ALL, out_port, ofp.OFPG_ANY, rules.COOKIE, cookie_mask, wanted
            )
            return int(self._ask(datapath, request)[0].body.flow_count)

        with self._lock:
            if count(out_port=vm_port) or count(in_port=vm_port) > count(
                cookie_mask=rules.COOKIE_MASK, in_port=vm_port
            ):
                return f"its flows name the VM's port ({vm_port}); match on the VM's MAC address instead"
            return "" if count(out_port=ofp.OFPP_NORMAL) else "none of its flows has the action NORMAL"

    def _apply(self, bridge: str, changes: list[Capture | Teach | Mute]) -> None:
        datapath = self._datapath(bridge)
        listing = self._ask(datapath, parser.OFPPortDescStatsRequest(datapath, 0))
        macs = {port.port_no: port.hw_addr for reply in listing for port in reply.body}
        for change in changes:
            # A port that has gone, with its VM, leaves only its flow to be removed.
            if isinstance(change, Capture) or change.port in macs:
                self._ask(datapath, _message(datapath, change, macs))

    def _ask(self, datapath: Any, message: Any) -> list[Any]:
        """Send a message, and return the replies that came before the barrier's."""
        # After one barrier, Open vSwitch's datapath may still be forwarding by the old flows.
        barriers = [parser.OFPBarrierRequest(datapath) for _ in range(2)]
        for each in (message, *barriers):
            datapath.send_msg(each)
        replies: list[Any] = []
        while True:
            try:
                reply = self._replies.get(timeout=_ANSWER_SECONDS)
            except queue.Empty:
                raise SwitchError(f"the switch did not answer within {_ANSWER_SECONDS} s") from None
            if reply.datapath is datapath and reply.xid == barriers[-1].xid:
                return replies
            if reply.datapath is datapath and reply.xid == message.xid:
                if isinstance(reply, parser.OFPErrorMsg):
                    raise SwitchError(f"the switch refused {type(message).__name__} ({reply.type}/{reply.code})")
                replies.append(reply)

    def _datapath(self, bridge: str) -> Any:
        if bridge not in self._datapaths:
            link = _ManagementSocket(socket.AF_UNIX)
            if link.connect_ex(bridge):
                link.close()
                raise SwitchError(f"nothing listens on {bridge}; check that ovs-vswitchd is running")
            datapath = _Datapath(link, bridge)
            threading.Thread(target=self._serve, args=(bridge, datapath), name="openflow", daemon=True).start()
            deadline = time.monotonic() + _ANSWER_SECONDS
            while datapath.state != MAIN_DISPATCHER:
                if time.monotonic() > deadline:
                    datapath.close()
                    raise SwitchError("the bridge does not speak OpenFlow 1.3; add OpenFlow13 to its protocols")
                time.sleep(0.002)
            self._datapaths[bridge] = datapath
        return self._datapaths[bridge]

    def _serve(self, bridge: str, datapath: Any) -> None:
        with contextlib.suppress(OSError), contextlib.closing(datapath):
            datapath.serve()
        with self._lock:
            if self._datapaths.get(bridge) is not datapath:
                return
            del self._datapaths[bridge]
        while True:  # A switch that restarts forgets its flows.
            with contextlib.suppress(SwitchError), self._lock:
                for (diverted_on, _), ports in self._diverted.items():
                    if diverted_on == bridge:
                        self._apply(bridge, rules.divert(ports))
                return
            time.sleep(0.25)


def _message(datapath: Any, change: Capture | Teach | Mute, macs: dict[int, str]) -> Any:
    if isinstance(change, Mute):
        config = ofp.OFPPC_NO_FWD if change.muted else 0
        return parser.OFPPortMod(datapath, change.port, macs[change.port], config, ofp.OFPPC_NO_FWD, 0)
    if isinstance(change, Teach):
        normal = [parser.OFPActionOutput(ofp.OFPP_NORMAL)]
        return parser.OFPPacketOut(datapath, ofp.OFP_NO_BUFFER, change.port, normal, change.frame)
    output = parser.OFPInstructionActions(ofp.OFPIT_APPLY_ACTIONS, [parser.OFPActionOutput(change.out_port)])
    return parser.OFPFlowMod(
        datapath,
        cookie=rules.COOKIE | change.out_port,
        cookie_mask=2**64 - 1,
        command=ofp.OFPFC_ADD if change.present else ofp.OFPFC_DELETE,
        priority=rules.TOP_PRIORITY,
        out_port=ofp.OFPP_ANY,
        out_group=ofp.OFPG_ANY,
        match=parser.OFPMatch(in_port=change.in_port) if change.present else parser.OFPMatch(),
        instructions=[output] if change.present else [],
    )


def embed() -> DivertApp:
    """Start the app in this process. Call it once."""
    manager = AppManager.get_instance()
    manager.instantiate(ofp_handler.OFPHandler)  # It does the handshake. Starting it would open port 6653.
    app: DivertApp = manager.instantiate(DivertApp)
    starter = threading.Thread(target=app.start, daemon=True)  # The app's own thread inherits `daemon`.
    starter.start()
    starter.join()
    return app
