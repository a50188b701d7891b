"""The kinds of value that a setting can have: how each is read, from TOML or from text, and how it is shown."""

import difflib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import time
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_interface
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from seamless.orchestrator.quantities import parse_duration, parse_size, show_duration, show_size
from seamless.orchestrator.settings import BACKGROUND, HOUSEKEEPING, ProbeReply

_HTTP_BODY_MAX_BYTES = 1000  # with the headers, the reply must fit one segment on any IPv6 path
_HOST = r"\w[\w.-]*|\[[0-9A-Fa-f:.]+\]"


@dataclass(frozen=True)
class Value:
    """`read` raises a `ValueError` that gives the fix, and reads what `show` writes."""

    read: Callable[[object], Any]
    show: Callable[[Any], str] = str


def likely(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'did you mean "{close[0]}"?' if close else f"use one of {', '.join(choices)}"


def _text(value: object) -> str:
    if isinstance(value, list | dict):
        raise ValueError("it takes one value, not a list or a table")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _validated(annotation: Any, expected: str) -> Callable[[object], Any]:
    adapter = TypeAdapter(annotation)

    def read(value: object) -> Any:
        try:
            return adapter.validate_python(_text(value))
        except ValidationError:
            raise ValueError(f'"{value}" is not {expected}') from None

    return read


def _matching(pattern: str, expected: str) -> Callable[[object], Any]:
    return _validated(Annotated[str, Field(pattern=pattern)], expected)


def choice(*choices: str) -> Value:
    def read(value: object) -> str:
        word = _text(value).lower()
        if "on" in choices:
            word = {"true": "on", "false": "off"}.get(word, word)
        if word not in choices:
            raise ValueError(f'"{value}" is not a choice; {likely(word, choices)}')
        return word

    return Value(read)


def or_off(kind: Value) -> Value:
    return Value(
        lambda value: None if _text(value).lower() in ("off", "never", "false") else kind.read(value),
        lambda value: "off" if value is None else kind.show(value),
    )


def list_of(kind: Value) -> Value:
    def read(value: object) -> tuple[Any, ...]:
        if not isinstance(value, list):
            text = _text(value)
            value = [] if text.lower() == "none" else [item for item in text.split(",") if item.strip()]
        return tuple(kind.read(item) for item in value)

    return Value(read, lambda items: ", ".join(map(kind.show, items)) or "none")


def duration(least_seconds: float = 0) -> Value:
    def read(value: object) -> float:
        seconds = parse_duration(_text(value))
        if seconds < least_seconds:
            raise ValueError(f'"{value}" is too short; write at least "{show_duration(least_seconds)}"')
        return seconds

    return Value(read, show_duration)


def _percent(value: object) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*%", _text(value))
    if not match:
        raise ValueError(f'"{value}" is not a percentage; write it like "10%"')
    return float(match[1])


def _network(value: object) -> IPv4Network | IPv6Network:
    try:
        interface = ip_interface(_text(value))
    except ValueError:
        raise ValueError(
            f'"{value}" is not an address or network; write it like "192.0.2.7" or "10.1.0.0/16"'
        ) from None
    if int(interface.ip) != int(interface.network.network_address):
        raise ValueError(f'"{value}" could be a host or a network; write "{interface.ip}" or "{interface.network}"')
    return interface.network


def _hours(value: object) -> tuple[time, time]:
    clock = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
    match = re.fullmatch(rf"{clock}\s*[-\N{{EN DASH}}]\s*{clock}", _text(value))
    if not match:
        raise ValueError(f'"{value}" is not a range of hours; write it like "09:00-17:00", on the 24-hour clock')
    start, end = time(int(match[1]) % 24, int(match[2])), time(int(match[3]) % 24, int(match[4]))
    if start == end:
        raise ValueError(f'"{value}" ends when it starts; to keep a VM awake all day, set idle_after to "off"')
    return start, end


def _listen_address(value: object) -> str:
    host, _, port = _text(value).rpartition(":")
    if not re.fullmatch(r"[\w.-]+|\[[0-9A-Fa-f:.]+\]", host):
        raise ValueError(f'"{value}" is not an address with a port; write it like "127.0.0.1:9477", or "off"')
    return f"{host}:{PORT.read(port)}"


def _ssh_address(value: object) -> str:
    match = re.fullmatch(rf"(?:\w[\w.-]*@)?(?:{_HOST})(?::(\d+))?", _text(value), re.ASCII)
    if not match:
        raise ValueError(f'"{value}" is not an SSH address; write it like "host", "root@host" or "root@host:2222"')
    if match[1]:
        PORT.read(match[1])
    return match[0]


def _etcd_url(value: object) -> str:
    match = re.fullmatch(rf"(https?)://({_HOST})(?::(\d+))?/?", _text(value), re.ASCII)
    if not match:
        raise ValueError(f'"{value}" is not the URL of an etcd member; write it like "https://etcd1.example:2379"')
    if match[1] == "http" and not _is_loopback(match[2]):
        raise ValueError(f'"{value}" would cross the network without TLS; write https://')
    return f"{match[1]}://{match[2]}:{PORT.read(match[3] or 2379)}"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _pattern_or_set(shipped: str, members: str) -> Value:
    def read(value: object) -> str:
        pattern = str(PATTERN.read(value))
        if pattern != shipped and (pattern[0] == "@" or difflib.get_close_matches(pattern, [shipped], cutoff=0.9)):
            raise ValueError(f'"{pattern}" is not a set of {members}; did you mean "{shipped}"?')
        return pattern

    return Value(read)


def _probe_reply(value: object) -> ProbeReply:
    keys = ("port", "http_status", "http_body")
    table = value if isinstance(value, dict) else dict(zip(keys, _text(value).split(":", 2), strict=False))
    if unknown := [key for key in table if key not in keys]:
        raise ValueError(f'a reply has no key "{unknown[0]}"; {likely(unknown[0], keys)}')
    if "port" not in table or ("http_body" in table and "http_status" not in table):
        raise ValueError('write a reply like { port = 22 } or { port = 80, http_status = 200, http_body = "ok" }')
    body = table.get("http_body", "")
    if not isinstance(body, str) or len(body.encode()) > _HTTP_BODY_MAX_BYTES:
        raise ValueError(f"http_body must be text of at most {_HTTP_BODY_MAX_BYTES} bytes")
    status = _http_status(table["http_status"]) if "http_status" in table else None
    return ProbeReply(PORT.read(table["port"]), status, body)


def _show_probe_reply(reply: ProbeReply) -> str:
    return ":".join(str(part) for part in (reply.port, reply.http_status, reply.http_body) if part)


_http_status = _validated(Annotated[int, Field(ge=200, le=599)], "an HTTP status; write 200 to 599")
_absolute_path = _matching(r"^/[^\x00]*$", 'an absolute path; start it with "/"')

BOOLEAN = Value(_validated(bool, "true or false; write one of those"), _text)
COUNT = Value(_validated(Annotated[int, Field(ge=1, le=1000)], "a count; write a whole number from 1 to 1000"))
PORT = Value(_validated(Annotated[int, Field(ge=1, le=65535)], "a port; write a number from 1 to 65535"))
SIZE = Value(lambda value: parse_size(_text(value)), show_size)
RATE = Value(lambda value: parse_size(_text(value).removesuffix("/s")), lambda size: f"{show_size(size)}/s")
PERCENT = Value(_percent, "{:g}%".format)
PATH = Value(lambda value: Path(_absolute_path(value)))
URI = Value(_matching(r"^[a-z][a-z0-9+]*://\S*$", 'a URI; write it like "qemu:///system" or "unix:///run/docker.sock"'))
WORD = Value(_matching(r"^\S+$", "a name; write one without spaces"))
TEXT = Value(_text)
PATTERN = Value(_matching(r"^.+$", 'a name or pattern; write it like "web-*"'))
SKIP_PATTERN = _pattern_or_set(HOUSEKEEPING, "timers")
IGNORE_PATTERN = _pattern_or_set(BACKGROUND, "processes")
OWNER = Value(_matching(r"^@?[^\s:,@][^\s:,]*$", 'a user or group; write it like "alice" or "@developers"'))
NETWORK = Value(_network, lambda network: str(network.network_address if network.num_addresses == 1 else network))
HOURS = Value(_hours, lambda hours: f"{hours[0]:%H:%M}-{hours[1]:%H:%M}")
LISTEN_ADDRESS = Value(_listen_address)
PROBE_REPLY = Value(_probe_reply, _show_probe_reply)
SSH_ADDRESS = Value(_ssh_address)
ETCD_URL = Value(_etcd_url)
HOST = Value(_matching(rf"^({_HOST})$", 'a host; write it like "kvm1.example", "192.0.2.7" or "[2001:db8::7]"'))
HOST_NAME = Value(
    _matching(r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,252}$", "a host's name; use letters, digits, dots and dashes")
)
KEY_PREFIX = Value(_matching(r"^(/[A-Za-z0-9_.-]+)+$", 'a prefix of keys; write it like "/seamless"'))
