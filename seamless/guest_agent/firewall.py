"""Whether the guest filters or forwards packets, which the sink cannot do in its place."""

from __future__ import annotations

import contextlib
import re
import shutil

from seamless.linux import netlink, procfs
from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.inventory import Firewall

_EVERY_PORT = ("tcp/1-65535", "udp/1-65535")
_NAT_RULE = re.compile(r'(-j |xt target "?)(DNAT|REDIRECT|TPROXY)(?![\w-])|(^|\s)(dnat|redirect|tproxy)(\s|$)')
_PORTS = re.compile(r"\b(tcp|udp)\b.*?dports? (\{[\d, -]+\}|\d[\d,:-]*)(?! map| \.)")


def published_ports(rules: str) -> tuple[str, ...]:
    """From `nft list ruleset` or `iptables-save`. A NAT rule that names no plain ports stands for all of them."""
    found: list[str] = []
    for line in rules.splitlines():
        rule = re.sub(r'comment "[^"]*"|^\s*(chain|table|#).*|(jump|goto|ct status) \S+', "", line)
        if _NAT_RULE.search(rule):
            match = _PORTS.search(rule)
            if not match or "!" in rule[match.start() : match.end()]:
                return _EVERY_PORT
            found += [f"{match[1]}/{span.replace(':', '-')}" for span in re.findall(r"\d+(?:[:-]\d+)?", match[2])]
    return tuple(found)


def _setting(path: str) -> str:
    with contextlib.suppress(OSError):
        return procfs.text(path).strip()
    return ""


def read_firewall() -> Firewall:
    forwarding = ("/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding")
    forwards = any(_setting(path) == "1" for path in forwarding)
    listings: list[tuple[str, ...]] = [
        (f"{name}tables-legacy-save",) for name in ("ip", "ip6") if _setting(f"/proc/net/{name}_tables_names")
    ]
    if netlink.has_nftables_policy():
        listings += [("nft", "-nn", "list", "ruleset")] if shutil.which("nft") else [("iptables-save",)]
    try:
        published = published_ports("\n".join(run(*command, timeout=10) for command in listings))
    except ProgramFailed:
        published = _EVERY_PORT
    return Firewall(bool(listings), forwards, published)
