"""enrol.py describe|add|remove VM: the host's half of installing an agent. Runs on the Python of the host's release."""

import base64
import hashlib
import json
import sys
from xml.etree import ElementTree

import libvirt

from seamless.orchestrator import agent_bundle
from seamless.orchestrator.config import load_config
from seamless.orchestrator.enrol import channel, guest_setup
from seamless.protocol.errors import SeamlessError
from seamless.protocol.guest import CHANNEL_NAME


def describe(domain):
    agent, unit = agent_bundle.build_agent(), agent_bundle.unit_text("seamless-agent.service").encode()
    macs = ElementTree.fromstring(domain.XMLDesc(0)).iterfind("devices/interface/mac")
    return {
        "identities": [domain.UUIDString(), *(mac.get("address") for mac in macs)],
        "channel": [CHANNEL_NAME in domain.XMLDesc(flags) for flags in (0, libvirt.VIR_DOMAIN_XML_INACTIVE)],
        "agent": base64.b64encode(agent).decode(),
        "checksums": [hashlib.sha256(content).hexdigest() for content in (agent, unit)],
        "probe": guest_setup.PROBE_SCRIPT,
        "install": agent_bundle.install_script(),
        "uninstall": agent_bundle.uninstall_script(),
    }


def main():
    action, name = sys.argv[1:]
    libvirt.registerErrorHandler(lambda _context, _error: None, None)
    try:
        domain = libvirt.open(load_config(None).daemon.libvirt_uri).lookupByName(name)
        if action == "describe":
            result = describe(domain)
        else:
            changed, obstacle = (channel.add_channel if action == "add" else channel.remove_channel)(domain)
            result = {"changed": changed, "obstacle": obstacle or ""}
    except (libvirt.libvirtError, SeamlessError) as error:
        sys.exit(f"{error}; seamless_guest_host and seamless_guest_name must name the VM's host and its libvirt name")
    print(json.dumps(result))


main()
