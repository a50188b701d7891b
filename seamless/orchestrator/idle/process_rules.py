"""Which rule applies to a guest's process: copy it, guard it, or ignore it."""

import tomllib
from importlib.resources import files

from seamless.config.settings import VmSettings
from seamless.config.values import BACKGROUND
from seamless.protocol.idle import IgnoreRules, first_match

_SHIPPED = tomllib.loads((files("seamless.orchestrator.idle") / "background.toml").read_text())


def rule_for(settings: VmSettings, name: str, unit: str) -> tuple[str, str]:
    """The rule, "copy", "guard", "ignore" or "" in that order of precedence, and the pattern that matched."""
    for rule, pattern in (
        ("copy", first_match(settings.copy_processes, name, unit)),
        ("guard", first_match(settings.guard_processes, name, unit)),
        ("ignore", ignore_rules(settings).match(name, unit)),
    ):
        if pattern:
            return rule, pattern
    return "", ""


def ignore_rules(settings: VmSettings) -> IgnoreRules:
    """The same rules for the agent, which needs to know only what is ignored."""
    patterns = [pattern for pattern in settings.ignore_processes if pattern != BACKGROUND]
    exceptions = [*settings.copy_processes, *settings.guard_processes]
    if BACKGROUND in settings.ignore_processes:
        exceptions += (pattern for pattern in _SHIPPED["exceptions"] if pattern not in patterns)
        patterns += _SHIPPED["patterns"]
    return IgnoreRules(tuple(patterns), tuple(exceptions))
