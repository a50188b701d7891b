"""Each VM's settings: the configuration, with what `seamless policy` has stored for it."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable, Mapping

from seamless.config.doubts import unknown_owners
from seamless.config.file import Config, describe
from seamless.config.lists import at_every_comma
from seamless.config.settings import VmSettings
from seamless.orchestrator.cycle.cycle import Vm
from seamless.orchestrator.store.journal import Journal
from seamless.protocol.api import Policy
from seamless.protocol.errors import Refused

log = logging.getLogger(__name__)


class Policies:
    def __init__(self, config: Callable[[], Config], journal: Journal) -> None:
        self._config, self._journal = config, journal
        self._lock = threading.Lock()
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
        return Policy(vm.name, overrides, describe(settings), tuple(unknown_owners(settings.owners)))

    def change(self, vm: Vm, changes: Mapping[str, str | None]) -> Policy:
        """None removes an override."""
        self.check(vm.name, {key: value for key, value in changes.items() if value is not None})
        with self._lock:
            if changes:
                merged = {**self._journal.policy(vm.uuid), **changes}
                self._journal.store_policy(vm.uuid, vm.name, {k: v for k, v in merged.items() if v is not None})
        return self.of(vm)

    def replace(self, vm: Vm, overrides: Mapping[str, str]) -> None:
        """For a VM that is about to come from another host, or has left for one."""
        with self._lock:
            self._journal.store_policy(vm.uuid, vm.name, overrides)
