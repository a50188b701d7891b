"""What is valid in a configuration and yet cannot have been meant."""

import grp
import pwd
from collections.abc import Collection, Iterable, Iterator

from seamless.config.file import Config, VmRule
from seamless.protocol.api import Finding


def doubts(config: Config, vms: Collection[str] | None) -> list[Finding]:
    """`vms` are the host's, if they are known."""
    owners = [*config.defaults.owners, *(owner for rule in config.rules for owner in rule.changes.get("owners", ()))]
    patterns = dict.fromkeys(pattern for rule in config.rules for pattern in _unmatched(rule, vms))
    fix = "correct it, unless that VM is yet to come; `seamless status` lists the VMs"
    unmatched = (Finding("configuration", "warning", f'match = "{each}" names no VM here', fix) for each in patterns)
    ambiguous = (each.partition("; ") for each in config.ambiguities)
    commas = (Finding("configuration", "warning", f"{what}, and is split there", cure) for what, _, cure in ambiguous)
    return [*commas, *unmatched, *unknown_owners(owners)]


def _unmatched(rule: VmRule, vms: Collection[str] | None) -> list[str]:
    if vms is None or rule.match in vms:
        return []
    return [each for each in rule.patterns if not any(map(VmRule(each, {}).applies_to, vms))]


def unknown_owners(owners: Iterable[str]) -> Iterator[Finding]:
    for owner in dict.fromkeys(owners):
        kind, look_up = ("group", grp.getgrnam) if owner.startswith("@") else ("user", pwd.getpwnam)
        try:
            look_up(owner.removeprefix("@"))
        except (KeyError, ValueError):
            fix = f"correct it, or create the {kind}; a group is written with an @ before its name"
            yield Finding("configuration", "warning", f'the owner "{owner}" is no {kind} here', fix)
