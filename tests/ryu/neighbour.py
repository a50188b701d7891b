"""An operator's own app. Like many, it clears a switch's flows when it connects. It logs what it is told."""

from ryu.base.app_manager import RyuApp
from ryu.controller import ofp_event
from ryu.controller.handler import CONFIG_DISPATCHER, MAIN_DISPATCHER, set_ev_cls


class Neighbour(RyuApp):
    OFP_VERSIONS = (4,)

    @set_ev_cls(ofp_event.EventOFPSwitchFeatures, CONFIG_DISPATCHER)
    def connected(self, event):
        datapath = event.msg.datapath
        ofp, parser = datapath.ofproto, datapath.ofproto_parser
        self.logger.info("neighbour saw a switch")
        everything = {"table_id": ofp.OFPTT_ALL, "out_port": ofp.OFPP_ANY, "out_group": ofp.OFPG_ANY}
        datapath.send_msg(parser.OFPFlowMod(datapath, command=ofp.OFPFC_DELETE, **everything))
        normal = parser.OFPInstructionActions(ofp.OFPIT_APPLY_ACTIONS, [parser.OFPActionOutput(ofp.OFPP_NORMAL)])
        datapath.send_msg(parser.OFPFlowMod(datapath, cookie=0xABC, priority=1, instructions=[normal]))

    @set_ev_cls(
        [ofp_event.EventOFPBarrierReply, ofp_event.EventOFPAggregateStatsReply, ofp_event.EventOFPErrorMsg],
        MAIN_DISPATCHER,
    )
    def overheard(self, event):
        self.logger.info("neighbour saw %s", type(event).__name__)
