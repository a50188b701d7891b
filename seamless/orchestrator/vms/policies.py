"""Each VM's settings: the configuration, with what `seamless policy` has stored for it."""

import contextlib
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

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

log = logging.getLogger(__name__)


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

    def change(self, vm: Vm, changes: Mapping[str, str | None], author: Author = OPERATOR) -> Policy:
        """None removes an override."""
        self.check(vm.name, {key: value for key, value in changes.items() if value is not None})
        settings = self.settings(vm)
        if author.is_tenant and (locked := [key for key in changes if key in settings.locked]):
            raise Refused(f"the host's operator has locked {locked[0]} for {vm.name}; ask them to change it")
        if changes:
            lasts = author.is_tenant and any(changes.values()) and settings.owner_overrides_last_seconds
            deeds = ", ".join(
                f"unset {key}" if value is None else f"set {key}={value}" for key, value in changes.items()
            )
            self._store(
                vm, changes, author, f"{author.name} {deeds}" + (f", for {show_duration(lasts)}" if lasts else "")
            )
        return self.of(vm)

    def _store(self, vm: Vm, changes: Mapping[str, str | None], author: Author, message: str) -> None:
        with self._lock:
            merged = {**self._journal.policy(vm.uuid), **changes}
            self._journal.store_policy(vm.uuid, vm.name, {k: v for k, v in merged.items() if v is not None})
            made = {k: at for k, at in self._journal.history(vm.uuid).owners_overrides.items() if k not in changes}
            made |= {key: time.time() for key, value in changes.items() if author.is_tenant and value is not None}
            self._journal.change_history(vm.uuid, vm.name, owners_overrides=made)
        self._events.add(vm.name, "policy_changed", message[:1000], vm.uuid)

    def expire(self, vm: Vm) -> None:
        """End the overrides of its owners that have run out, or whose keys have been locked since."""
        with self._lock:
            for key, at in self._journal.history(vm.uuid).owners_overrides.items():
                settings = self.settings(vm)
                if key in settings.locked or time.time() > at + (settings.owner_overrides_last_seconds or math.inf):
                    cause = "the key is locked" if key in settings.locked else "its time is up"
                    self._store(vm, {key: None}, OPERATOR, f"an owner's override of {key} has ended, as {cause}")

    def hold_awake(self, vm: Vm, seconds: float, reason: str, author: Author) -> None:
        settings = self.settings(vm)
        if author.is_tenant and seconds > (most_seconds := settings.owner_overrides_last_seconds or math.inf):
            raise Refused(
                f"the host's operator lets you keep {vm.name} awake for {show_duration(most_seconds)} at a time"
            )
        self._journal.change_history(vm.uuid, vm.name, awake_until=time.time() + seconds, awake_reason=reason)
        deed = f"keeps it awake for {show_duration(seconds)}" if seconds else "no longer keeps it awake"
        self._events.add(vm.name, "kept_awake", f"{author.name} {deed}", vm.uuid)

    def replace(self, vm: Vm, overrides: Mapping[str, str]) -> None:
        """For a VM that is about to come from another host, or has left for one."""
        with self._lock:
            self._journal.store_policy(vm.uuid, vm.name, overrides)
