"""What a park may not leave behind on the lab's host."""

from seamless.lab import layout
from seamless.linux.programs import run
from seamless.network.diversion import TAP_PREFIXES
from tests.driving import eventually
from tests.victims import sinks


def leftovers(bridge_kind):
    host = layout.on_host()
    links = run(*host, "ip", "-brief", "link").splitlines()
    found = [line.split()[0] for line in links if line.startswith(TAP_PREFIXES)]
    found += run(*host, "find", "/run/seamless", "-name", "*.img").split()
    found += sinks()
    if bridge_kind == "ovs":
        switch = run(
            *host, "sh", "-c", f"ovs-ofctl dump-flows {layout.BRIDGE}; ovs-ofctl show {layout.BRIDGE}; ovs-vsctl show"
        )
        found += [
            line
            for line in switch.splitlines()
            if any(mark in line for mark in ("0x5ea31e55", "NO_FWD", *TAP_PREFIXES))
        ]
    else:
        listing = "for d in $(ls /sys/class/net); do tc filter show dev $d ingress; tc filter show dev $d egress; done"
        found += run(*host, "sh", "-c", f"{listing} 2>/dev/null; true").splitlines()
    return found


def assert_nothing_left(bridge_kind, in_guests=list):
    def everything():
        return [*leftovers(bridge_kind), *in_guests()]

    eventually(lambda: not everything(), 45, everything)
