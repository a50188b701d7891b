"""etcd's keys and leases, through whichever member answers."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception
from etcd3gw.lease import Lease

from seamless.config.settings import FleetSettings
from seamless.protocol.errors import SeamlessError

T = TypeVar("T")
TIMEOUT_SECONDS = 2.0
_PAGE_KEYS = 2000  # Parsing a page holds the interpreter's lock, which a wake may be waiting for.
_TRANSACTION_KEYS = 100  # etcd's default limit is 128.


class DirectoryDown(SeamlessError):
    """No member of etcd carried the request out, or none said so."""


@dataclass(frozen=True)
class Entry:
    key: str
    value: bytes
    lease: int


class Store:
    """Thread-safe. Methods raise `DirectoryDown`."""

    def __init__(self, settings: FleetSettings, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        self._members = [_client(url, settings, timeout_seconds) for url in settings.etcd]
        self._preferred = 0

    def get(self, key: str) -> Entry | None:
        return next(iter(self._ask(partial(_read, start=key, end=None))), None)

    def under(self, folder: str) -> Iterator[Entry]:
        """The keys that start with `folder` and a slash, in order."""
        start, end = f"{folder}/", f"{folder}0"  # "0" follows "/" in ASCII.
        while True:
            page = self._ask(partial(_read, start=start, end=end))
            yield from page
            if len(page) < _PAGE_KEYS:
                return
            start = page[-1].key + "\0"

    def create(self, key: str, value: bytes, lease: int) -> bool:
        """False if the key exists."""
        return bool(self._ask(lambda member: member.create(key, value, Lease(lease, member))))

    def write(self, changes: Mapping[str, bytes | None], lease: int) -> None:
        """None deletes a key."""
        steps = [
            {"request_delete_range": {"key": _base64(key.encode())}}
            if value is None
            else {"request_put": {"key": _base64(key.encode()), "value": _base64(value), "lease": lease}}
            for key, value in changes.items()
        ]
        for at in range(0, len(steps), _TRANSACTION_KEYS):
            self._ask(partial(Etcd3Client.transaction, txn={"success": steps[at : at + _TRANSACTION_KEYS]}))

    def grant(self, seconds: int) -> int:
        return int(self._ask(lambda member: member.lease(seconds).id))

    def renew(self, lease: int) -> bool:
        """False if it has expired."""
        return bool(self._ask(lambda member: Lease(lease, member).refresh()) > 0)

    def revoke(self, lease: int) -> None:
        self._ask(lambda member: Lease(lease, member).revoke())

    def close(self) -> None:
        for member in self._members:
            member.session.close()

    def _ask(self, request: Callable[[Any], T]) -> T:
        failures, first = [], self._preferred
        for index in (*range(first, len(self._members)), *range(first)):
            member = self._members[index]
            try:
                answer = request(member)
            # A member with no leader answers a renewal with an error in place of the result, hence LookupError.
            except (Etcd3Exception, OSError, ValueError, LookupError) as error:
                failures.append(f"{member.base_url}: {_cause(error)}")
            else:
                self._preferred = index
                return answer
        raise DirectoryDown(f"the fleet's directory does not answer ({'; '.join(failures)}); check etcd and [fleet]")


def _client(url: str, settings: FleetSettings, timeout_seconds: float) -> Any:
    parts = urlsplit(url)
    client = Etcd3Client(
        parts.hostname,
        parts.port,
        parts.scheme,
        ca_cert=str(settings.ca) if settings.ca else None,
        cert_key=str(settings.key) if settings.key else None,
        cert_cert=str(settings.certificate) if settings.certificate else None,
        timeout=timeout_seconds,
        api_path="/v3/",
    )
    client.session.trust_env = False  # $REQUESTS_CA_BUNDLE would replace the fleet's authority, and a proxy its route.
    return client


def _read(member: Any, start: str, end: str | None) -> list[Entry]:
    query = {"key": _base64(start.encode())}
    if end:
        query |= {"range_end": _base64(end.encode()), "limit": str(_PAGE_KEYS)}
    # Not the client's `get`, whose releases differ in who encodes the range's end.
    found = member.post(member.get_url("/kv/range"), json=query).get("kvs", ())
    return [
        Entry(
            base64.b64decode(each["key"]).decode(errors="replace"),
            base64.b64decode(each.get("value", "")),
            int(each.get("lease", 0)),
        )
        for each in found
    ]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _cause(error: Exception) -> str:
    """The HTTP library wraps the cause in three layers of its own."""
    text = str(getattr(error, "detail_text", None) or error)
    if inner := re.search(r"\[(?:SSL: \w+|Errno -?\d+)\] ([^(\"]+)", text):
        return inner[1].strip(" ')")
    return "it timed out" if "timed out" in text else text[:200]
