"""What a host remembers about its place in the fleet across restarts."""

import json
import logging
import secrets
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from seamless.protocol.codec import from_plain, to_plain
from seamless.protocol.errors import BadMessage, SeamlessError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stored:
    instance: str
    draining: bool = False
    version: int = 1


class Membership:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        try:
            self._stored = from_plain(_Stored, json.loads(path.read_bytes()))
        except (OSError, ValueError, BadMessage) as error:
            damaged = not isinstance(error, FileNotFoundError)
            if damaged:
                log.error("cannot read %s (%s); this host takes no VM until `seamless drain --undo`", path, error)
            self._stored = _Stored(secrets.token_hex(8), draining=damaged)
            try:
                self.set_draining(damaged)
            except SeamlessError as failure:  # A full disk must not keep the daemon from its parked VMs.
                log.error("%s", failure)

    @property
    def instance(self) -> str:
        return self._stored.instance

    @property
    def draining(self) -> bool:
        return self._stored.draining

    def set_draining(self, draining: bool) -> None:
        with self._lock:
            stored, draft = replace(self._stored, draining=draining), self._path.with_suffix(".new")
            try:
                draft.write_text(json.dumps(to_plain(stored)))
                draft.replace(self._path)
            except OSError as error:
                raise SeamlessError(f"cannot write {self._path}: {error.strerror}; check its disk") from error
            self._stored = stored
