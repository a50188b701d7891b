"""The one change that would help a VM most, as a command, and why."""

import json
import re
import shlex
from collections.abc import Sequence

from seamless.config.file import describe
from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.gist import OFF, WAITING
from seamless.orchestrator.idle.visits import Monitor
from seamless.protocol.api import VmReport

_DAY = 86400
_OFTEN_A_DAY = 12
_TELLING_SECONDS, _TELLING_SHARE = 3600, 0.1
_SHORT_IDLE_SECONDS = 300
_DUE = re.compile(r"the timer (\S+) is due")


def advise(vm: VmReport, settings: VmSettings, obstacle: str, monitors: Sequence[Monitor]) -> tuple[str, str]:
    def policy(*words: str) -> str:
        return shlex.join(("seamless", "policy", vm.name, *words))

    seconds = vm.parked_seconds + vm.squeezed_seconds + vm.awake_seconds
    if vm.state == "stopped":
        return "", "it is stopped"
    if obstacle:
        return shlex.join(("seamless", "doctor", vm.name)), f"it cannot be parked: {obstacle}"
    if settings.idle_after_seconds is None:
        if vm.parked_seconds:
            return policy("--idle-after", "15m"), "it parks only when somebody asks"
        return policy("--observe-only"), "nothing watches it yet"
    if monitors:
        return policy(*_ignoring(monitors[0], settings)), monitors[0].describe()
    if settings.observe_only and vm.would_park_seconds:
        idle_after, share = show_duration(settings.idle_after_seconds), vm.would_park_seconds / seconds
        return policy(
            "--no-observe-only", "--idle-after", idle_after
        ), f"it would have been parked {share:.0%} of the time"
    if settings.strategy == "ram":
        return policy("--set", "strategy=swap"), "the strategy ram frees no memory"
    waker = vm.woken_by[0] if vm.woken_by else None
    if waker and (timer := _DUE.fullmatch(waker.what)) and waker.amount > _OFTEN_A_DAY * max(1, seconds / _DAY):
        skipped = json.dumps([*settings.skip_timers, timer[1]])
        return policy(
            "--set", f"skip_timers={skipped}"
        ), f"{timer[1]} woke it {waker.amount:.0f} times; see if it may wait"
    hindrance = next((each for each in vm.kept_awake_by if each.what != OFF), None)  # That has been changed since.
    if hindrance and vm.awake_seconds > seconds * _TELLING_SHARE:
        if hindrance.what != WAITING:
            return shlex.join(("seamless", "why", vm.name)), f"it was mostly kept awake by this: {hindrance.what}"
        if settings.idle_after_seconds > _SHORT_IDLE_SECONDS and seconds > _TELLING_SECONDS:
            return policy("--idle-after", show_duration(_SHORT_IDLE_SECONDS)), "it was mostly awake with no use"
    elif vm.parked_seconds > _DAY * (1 + vm.wakes) and settings.strategy == "swap" and not settings.disk_after_seconds:
        return policy("--set", "disk_after=6h"), "it sleeps for days, and could leave the swap to others"
    if settings.observe_only:
        return "", f"it has not yet been idle for {show_duration(settings.idle_after_seconds)}; look again later"
    return "", "nothing stands in its way"


def _ignoring(monitor: Monitor, settings: VmSettings) -> tuple[str, ...]:
    """An override replaces a list, so what is configured is repeated."""
    sources = json.dumps([*map(str, settings.ignore_sources), monitor.peer])
    if any(each.port == monitor.port for each in settings.probe_replies):
        return "--set", f"ignore_sources={sources}"
    replies = [describe(settings)["probe_replies"].strip("[]")] if settings.probe_replies else []
    return "--set", f"ignore_sources={sources}", "--set", f"probe_replies=[{', '.join([*replies, monitor.reply])}]"
