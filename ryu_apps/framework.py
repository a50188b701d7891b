"""OpenFlow 1.3's messages: Ryu's under ryu-manager, and those of its continuation, os-ken, anywhere else."""

import sys

if "ryu" in sys.modules:
    from ryu.ofproto import ofproto_v1_3 as ofp
    from ryu.ofproto import ofproto_v1_3_parser as parser
else:
    from os_ken.ofproto import ofproto_v1_3 as ofp
    from os_ken.ofproto import ofproto_v1_3_parser as parser

__all__ = ["ofp", "parser"]
