"""Each VM's settings: the configuration, with what `seamless policy` has stored for it."""

import contextlib
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from seamless.config.doubts import unknown_owners
from seamless.config.file import Config, describe
from seamless.config.lists import at_every_comma
from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.orchestrator.cycle.cycle import Vm
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal
from seamless.protocol.api import Policy
from seamless.protocol.errors import Refused
from seamless.protocol.idle import Usage
from seamless.protocol.peers import Hold, OwnersChange, Terms
from seamless.protocol.text import printable

log = logging.getLogger(__name__)
_UNWATCHED_SECONDS = 3600  # With no sample for this long, the VM has been parked or stopped.


@dataclass(frozen=True)
class Author:
    name: str
    is_tenant: bool = False


OPERATOR = Author("the operator")


class Policies:
    def __init__(self, config: Callable[[], Config], journal: Journal, events: Events) -> None:
        self._config, self._journal, self._events = config, journal, events
        self._lock = threading.RLock()
        self._known: dict[str, tuple[Config, Mapping[str, str], VmSettings]] = {}
        self._inhibited_at: dict[str, float] = {}  # by UUID, when a sample last showed an inhibitor

    def settings(self, vm: Vm) -> VmSettings:
        """Never raises. Every sample asks, so the answer is kept for as long as what it was made from."""
        config, overrides = self._config(), self._journal.policy(vm.uuid)
        known = self._known.get(vm.name)
        if not known or known[0] is not config or known[1] != overrides:
            known = self._known[vm.name] = config, overrides, self.applied(vm.name, overrides)
        return known[2]

    def applied(self, name: str, overrides: Mapping[str, str]) -> VmSettings:
        """An override that this release cannot read is passed over. It stays stored, for the release that wrote it."""
        readable = {}
        for key, value in overrides.items():
            for text in (value, json.dumps(at_every_comma(value), ensure_ascii=False)):
                with contextlib.suppress(Refused):
                    self.check(name, {key: text})
                    readable[key] = text
                    break
            else:
                log.warning("a stored setting is passed over: %s = %r", key, value, extra={"vm": name})
        return self._config().for_vm(name, readable)

    def check(self, name: str, overrides: Mapping[str, str]) -> None:
        """Raises `Refused` unless this release can read them all."""
        self._config().for_vm(name, overrides)

    def of(self, vm: Vm) -> Policy:
        settings, overrides = self.settings(vm), dict(self._journal.policy(vm.uuid))
        warnings, sources = tuple(unknown_owners(settings.owners)), self._config().sources(vm.name)
        return Policy(vm.name, overrides, describe(settings), warnings, sources)

    def terms(self, vm: Vm) -> Terms:
        return self._journal.history(vm.uuid).terms

    def refuse_locked(self, vm: Vm, keys: Iterable[str], author: Author) -> None:
        if author.is_tenant and (locked := [key for key in keys if key in self.settings(vm).locked]):
            raise Refused(f"the host's operator has locked {locked[0]} for {vm.name}; ask them to change it")

    def change(self, vm: Vm, changes: Mapping[str, str | None], author: Author = OPERATOR) -> Policy:
        """None removes an override."""
        self.check(vm.name, {key: value for key, value in changes.items() if value is not None})
        self.refuse_locked(vm, changes, author)
        with self._lock:
            stored, made = self._journal.policy(vm.uuid), self.terms(vm).changes
            if changes := {key: value for key, value in changes.items() if stored.get(key) != value or key in made}:
                lasts = author.is_tenant and self.settings(vm).owner_overrides_last_seconds
                deeds = (f"unset {key}" if value is None else f"set {key}={value}" for key, value in changes.items())
                message = f"{author.name} {', '.join(deeds)}" + (f", for {show_duration(lasts)}" if lasts else "")
                self._store(vm, changes, author, message)
        return self.of(vm)

    def _store(self, vm: Vm, changes: Mapping[str, str | None], author: Author, message: str) -> None:
        stored, terms = self._journal.policy(vm.uuid), self.terms(vm)
        made = {key: each for key, each in terms.changes.items() if key not in changes}
        for key, value in changes.items() if author.is_tenant else ():
            if value != (displaced := terms.changes[key].displaced if key in terms.changes else stored.get(key)):
                made[key] = OwnersChange(time.time(), displaced)
        merged = {key: value for key, value in {**stored, **changes}.items() if value is not None}
        self._journal.store_policy(vm.uuid, vm.name, merged)
        self._journal.change_history(vm.uuid, vm.name, terms=replace(terms, changes=made))
        self._events.add(vm.name, "policy_changed", message[:1000], vm.uuid)

    def expire(self, vm: Vm) -> None:
        """Take back the changes of its owners that have run out, or whose keys have been locked since."""
        with self._lock:
            for key, change in self.terms(vm).changes.items():
                settings = self.settings(vm)
                is_over = time.time() > change.at + (settings.owner_overrides_last_seconds or math.inf)
                if is_over or key in settings.locked:
                    cause = "its time is up" if is_over else "the key is locked"
                    self._store(
                        vm, {key: change.displaced}, OPERATOR, f"an owner's change of {key} has ended, as {cause}"
                    )

    def allow_hold(self, vm: Vm, reason: str, author: Author) -> float | None:
        """For one that lasts as long as its client. Returns its limit in seconds."""
        if not author.is_tenant:
            return None
        self._events.add(vm.name, "kept_awake", f"{author.name} keeps it awake for {reason}", vm.uuid)
        return self.settings(vm).owner_overrides_last_seconds

    def hold_awake(self, vm: Vm, seconds: float, reason: str, author: Author) -> None:
        """The operator's end of a hold also ends the owners'."""
        most_seconds = self.settings(vm).owner_overrides_last_seconds or math.inf
        if author.is_tenant and seconds > most_seconds:
            raise Refused(
                f"the host's operator lets you keep {vm.name} awake for {show_duration(most_seconds)} at a time"
            )
        with self._lock:
            terms, whose = self.terms(vm), "owners" if author.is_tenant else "operator"
            holds = {key: each for key, each in terms.holds.items() if key != whose and (seconds or author.is_tenant)}
            holds |= {whose: Hold(time.time() + seconds, reason)} if seconds else {}
            if holds != terms.holds:
                self._journal.change_history(vm.uuid, vm.name, terms=replace(terms, holds=holds))
                deed = f"keeps it awake for {show_duration(seconds)}" if seconds else "no longer keeps it awake"
                self._events.add(vm.name, "kept_awake", f"{author.name} {deed}", vm.uuid)

    def bound_inhibitors(self, vm: Vm, usage: Usage) -> Usage:
        """Past `owner_overrides_last`, the guest's inhibitors are no longer use, but only work that is waiting.

        They may mark a backup, which a pause could break. So the VM is squeezed once it is idle, and never paused.
        """
        what = f"the inhibitor {printable(usage.inhibitors[0][:150])}" if usage.inhibitors else ""
        if self._time_inhibitors(vm, what) and what:
            return replace(usage, inhibitors=(), overdue_inhibitor=what, park_requested=False)
        return replace(usage, overdue_inhibitor="")

    def _time_inhibitors(self, vm: Vm, what: str) -> bool:
        """Whether they are overdue. Neither a new name nor a break too short for a park starts the count again."""
        settings, now = self.settings(vm), time.time()
        bound, idle_after = settings.owner_overrides_last_seconds, settings.idle_after_seconds or 0
        if not (bound or self.terms(vm).inhibited_since):
            return False
        with self._lock:
            before = self.terms(vm)
            since, break_seconds = before.inhibited_since, now - self._inhibited_at.pop(vm.uuid, now)
            if not bound or break_seconds >= idle_after + (_UNWATCHED_SECONDS if what else 0):
                since = 0
            if bound and what and not since:
                since, message = now, f"the guest keeps it awake with {what}, for up to {show_duration(bound)}"
                self._events.add(vm.name, "kept_awake", message, vm.uuid)
            if since:
                self._inhibited_at[vm.uuid] = now if what else now - break_seconds
            is_overdue = bool(bound and since and now > since + bound and (what or before.inhibited_too_long))
            if (terms := replace(before, inhibited_since=since, inhibited_too_long=is_overdue)) != before:
                self._journal.change_history(vm.uuid, vm.name, terms=terms)
            if is_overdue and not before.inhibited_too_long:
                self._events.add(vm.name, "kept_awake", f"{self.overdue_note(vm)} ({what})", vm.uuid)
            return is_overdue

    def overdue_note(self, vm: Vm) -> str:
        """Empty unless its guest's inhibitors have outlasted their bound."""
        settings = self.settings(vm)
        bound = settings.owner_overrides_last_seconds
        if not (bound and settings.idle_after_seconds is not None and self.terms(vm).inhibited_too_long):
            return ""
        return (
            f"the guest has inhibited parking for longer than the {show_duration(bound)} that the host's operator "
            "allows, so the VM may be squeezed when it is idle, though not paused"
        )

    def replace(self, vm: Vm, overrides: Mapping[str, str], terms: Terms | None = None) -> None:
        """For a VM that is about to come from another host, or has left for one."""
        with self._lock:
            self._journal.store_policy(vm.uuid, vm.name, overrides)
            self._journal.change_history(vm.uuid, vm.name, terms=terms or Terms())
