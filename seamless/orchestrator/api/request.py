"""One line from an API client, checked and turned into a `Request`."""

import json
from dataclasses import dataclass, field, fields

from seamless.orchestrator.store.ledger import DAY, KEPT_SECONDS
from seamless.protocol.api import API_VERSION, STRATEGIES
from seamless.protocol.codec import from_plain
from seamless.protocol.errors import BadMessage
from seamless.protocol.peers import Arrival, Requester

VM_OPERATIONS = ("park", "wake", "shutdown", "why", "policy", "keep_awake", "examine", "upgrade")
OPERATIONS = (
    *VM_OPERATIONS,
    *("status", "names", "events", "reload", "wake_or_save", "prepare_reboot", "report", "fleet", "drain", "receive"),
)
MAX_TEXT_CHARACTERS = 255


@dataclass(frozen=True)
class Request:
    op: str
    vm: str | None = None
    strategy: str | None = None
    dry_run: bool = False
    follow: bool = False
    reason: str = ""
    changes: dict[str, str | None] = field(default_factory=dict)
    host: str = ""
    undo: bool = False
    prepare: bool = False
    copy: bool = False
    seconds: float | None = None
    fleet: bool = False
    requester: Requester | None = None
    arrival: Arrival | None = None


def parse_request(line: bytes) -> Request:
    """Raises `BadMessage`, and nothing else."""
    try:
        plain = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        raise BadMessage(f"the request is not one line of JSON: {error}") from None
    if not isinstance(plain, dict):
        raise BadMessage("the request is not a JSON object")
    version = plain.pop("version", None)
    if type(version) is not int or version != API_VERSION:
        raise BadMessage(f'this daemon speaks only "version": {API_VERSION} of the API; use a client of its release')
    # Skipping a misspelt "dry_run" would park the VM.
    if unknown := plain.keys() - {each.name for each in fields(Request)}:
        raise BadMessage(f"a request has no field {min(unknown)!r}")
    if plain.get("op") not in OPERATIONS:
        raise BadMessage(f'"op" must be one of {", ".join(OPERATIONS)}')
    request = from_plain(Request, plain)
    _check(request)
    return request


def _check(request: Request) -> None:
    if request.op in VM_OPERATIONS and request.vm is None:
        raise BadMessage(f'{request.op} needs a "vm"')
    if request.strategy not in (None, *STRATEGIES):
        raise BadMessage(f'"strategy" must be one of {", ".join(STRATEGIES)}')
    if request.dry_run and request.op != "park":
        raise BadMessage("only park has a dry run")
    if request.seconds is not None and not 0 <= request.seconds <= KEPT_SECONDS:
        raise BadMessage(f"the time must be between 0 and {KEPT_SECONDS // DAY} days")
    if request.op == "drain" and not request.host:
        raise BadMessage('drain needs a "host"')
    if request.op == "receive" and not (request.vm and request.arrival and request.arrival.memory_bytes > 0):
        raise BadMessage('receive needs a "vm", and an "arrival" with its size')
    for name, text in (("vm", request.vm or ""), ("reason", request.reason), ("host", request.host)):
        if len(text) > MAX_TEXT_CHARACTERS or not text.isprintable():
            raise BadMessage(f'"{name}" must be at most {MAX_TEXT_CHARACTERS} printable characters')
    for key, value in request.changes.items():
        if not (key + (value or "")).isprintable():
            raise BadMessage(f"the setting {key!r} holds a character that is not printable")
