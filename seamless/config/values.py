"""The kinds of value that a setting can have: how pydantic reads each, from TOML or from text, and shows it.

Whatever a kind shows, it reads back. A value that it cannot read raises a `ValueError` that gives the fix.
"""

import difflib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_interface
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    WrapSerializer,
    WrapValidator,
)

from seamless.config import hours, lists
from seamless.config.quantities import parse_duration, parse_size, show_duration, show_size
from seamless.protocol.api import STRATEGIES, TENANT_POLICY_KEYS

T = TypeVar("T")
HOUSEKEEPING = "@housekeeping"  # in skip_timers, stands for the patterns in idle/housekeeping.toml
BACKGROUND = "@background"  # in ignore_processes, stands for those in idle/background.toml
_HTTP_BODY_MAX_BYTES = 1000  # with the headers, the reply must fit one segment on any IPv6 path
_HOST = r"\w[\w.-]*|\[[0-9A-Fa-f:.]+\]"


def key_name(field: str) -> str:
    return re.sub("_(bytes_per_second|bytes|seconds|percent)$", "", field)


class Table:
    __pydantic_config__ = ConfigDict(extra="forbid", alias_generator=key_name)


@dataclass(frozen=True)
class ProbeReply:
    """What a parked VM says to an ignored source on this TCP port. Without `http_status` it only accepts."""

    port: int
    http_status: int | None = None
    http_body: str = ""


def likely(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'did you mean "{close[0]}"?' if close else f"use one of {', '.join(choices)}"


def _text(value: object) -> str:
    if isinstance(value, list | dict):
        raise ValueError("it takes one value, not a list or a table")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _read_by(read: Callable[[str], object]) -> PlainValidator:
    return PlainValidator(lambda value: read(_text(value)))


def _expecting(expected: str) -> WrapValidator:
    """Has pydantic check the value, and says what to write if it is not valid."""

    def read(value: object, validate: Callable[[str], object]) -> object:
        try:
            return validate(_text(value))
        except ValidationError:
            raise ValueError(f'"{value}" is not {expected}') from None

    return WrapValidator(read)


def _one_of(*choices: str) -> PlainValidator:
    def read(value: str) -> str:
        word = value.lower()
        if "on" in choices:
            word = {"true": "on", "false": "off"}.get(word, word)
        if word not in choices:
            raise ValueError(f'"{value}" is not a choice; {likely(word, choices)}')
        return word

    return _read_by(read)


def _read_or_off(value: object, read: Callable[[object], T]) -> T | None:
    return None if _text(value).lower() in ("off", "never", "false") else read(value)


def _reading(continues: lists.Continues) -> WrapValidator:
    def read(value: object, read_items: Callable[[object], T]) -> T:
        items = value if isinstance(value, list) else lists.split(_text(value), continues)
        if continues is lists.in_pattern:  # No name has a comma, so ["web1, web2"] is two of them.
            parts = (lists.split(str(each), continues) if _is_names(each) else [each] for each in items)
            items = [part for several in parts for part in several]
        return read_items([] if lists.is_nothing(items) else items)

    return WrapValidator(read)


def _is_names(item: object) -> bool:
    return isinstance(item, str) and "," in item and ": " not in item


def _showing(continues: lists.Continues) -> WrapSerializer:
    return WrapSerializer(lambda items, show: lists.join(show(items), continues))


def _at_least(least_seconds: float) -> AfterValidator:
    def check(seconds: float) -> float:
        if seconds < least_seconds:
            raise ValueError(
                f'"{show_duration(seconds)}" is too short; write at least "{show_duration(least_seconds)}"'
            )
        return seconds

    return AfterValidator(check)


def _percent(value: str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*%", value)
    if not match:
        raise ValueError(f'"{value}" is not a percentage; write it like "10%"')
    return float(match[1])


def _absolute_path(value: str) -> Path:
    if not value.startswith("/") or "\0" in value:
        raise ValueError(f'"{value}" is not an absolute path; start it with "/"')
    return Path(value)


def _network(value: str) -> IPv4Network | IPv6Network:
    try:
        interface = ip_interface(value)
    except ValueError:
        raise ValueError(
            f'"{value}" is not an address or network; write it like "192.0.2.7" or "10.1.0.0/16"'
        ) from None
    if int(interface.ip) != int(interface.network.network_address):
        raise ValueError(f'"{value}" could be a host or a network; write "{interface.ip}" or "{interface.network}"')
    return interface.network


def _listen_address(value: str) -> str:
    host, _, port = value.rpartition(":")
    if not re.fullmatch(r"[\w.-]+|\[[0-9A-Fa-f:.]+\]", host):
        raise ValueError(f'"{value}" is not an address with a port; write it like "127.0.0.1:9477", or "off"')
    return f"{host}:{_port(port)}"


def _ssh_address(value: str) -> str:
    match = re.fullmatch(rf"(?:\w[\w.-]*@)?(?:{_HOST})(?::(\d+))?", value, re.ASCII)
    if not match:
        raise ValueError(f'"{value}" is not an SSH address; write it like "host", "root@host" or "root@host:2222"')
    if match[1]:
        _port(match[1])
    return match[0]


def _etcd_url(value: str) -> str:
    match = re.fullmatch(rf"(https?)://({_HOST})(?::(\d+))?/?", value, re.ASCII)
    if not match:
        raise ValueError(f'"{value}" is not the URL of an etcd member; write it like "https://etcd1.example:2379"')
    if match[1] == "http" and not _is_loopback(match[2]):
        raise ValueError(f'"{value}" would cross the network without TLS; write https://')
    return f"{match[1]}://{match[2]}:{_port(match[3] or 2379)}"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _or_set(shipped: str, members: str) -> AfterValidator:
    def check(pattern: str) -> str:
        if pattern != shipped and (pattern[0] == "@" or difflib.get_close_matches(pattern, [shipped], cutoff=0.9)):
            raise ValueError(f'"{pattern}" is not a set of {members}; did you mean "{shipped}"?')
        return pattern

    return AfterValidator(check)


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
    return ProbeReply(_port(table["port"]), status, body)


def _show_probe_reply(reply: ProbeReply) -> str:
    return ":".join(str(part) for part in (reply.port, reply.http_status, reply.http_body) if part)


def _show_network(network: Any) -> str:
    return str(network.network_address if network.num_addresses == 1 else network)


_AS_TEXT = PlainSerializer(_text)
OrOff = Annotated[
    T | None, WrapValidator(_read_or_off), WrapSerializer(lambda value, show: "off" if value is None else show(value))
]
Many = Annotated[tuple[T, ...], _reading(lists.never), _showing(lists.never)]
Patterns = Annotated[tuple[T, ...], _reading(lists.in_pattern), _showing(lists.in_pattern)]
Boolean = Annotated[bool, _expecting("true or false; write one of those"), _AS_TEXT]
Count = Annotated[int, Field(ge=1, le=1000), _expecting("a count; write a whole number from 1 to 1000"), _AS_TEXT]
Port = Annotated[int, Field(ge=1, le=65535), _expecting("a port; write a number from 1 to 65535"), _AS_TEXT]
Size = Annotated[int, _read_by(parse_size), PlainSerializer(show_size)]
Rate = Annotated[
    int, _read_by(lambda text: parse_size(text.removesuffix("/s"))), PlainSerializer(lambda n: f"{show_size(n)}/s")
]
Percent = Annotated[float, _read_by(_percent), PlainSerializer(lambda percent: f"{percent:g}%")]
Duration = Annotated[float, _read_by(parse_duration), PlainSerializer(show_duration)]
Deadline = Annotated[Duration, _at_least(0.001)]
Interval = Annotated[Duration, _at_least(0.1)]
Period = Annotated[Duration, _at_least(1)]
Hours = Annotated[hours.Hours, _read_by(hours.parse_hours), PlainSerializer(str)]
ManyHours = Annotated[tuple[Hours, ...], _reading(lists.in_hours), _showing(lists.in_hours)]
Text = Annotated[str, _read_by(str)]
Word = Annotated[str, Field(pattern=r"^\S+$"), _expecting("a name; write one without spaces")]
Pattern = Annotated[str, Field(pattern=r"^.+$"), _expecting('a name or pattern; write it like "web-*"')]
TimerPattern = Annotated[Pattern, _or_set(HOUSEKEEPING, "timers")]
ProcessPattern = Annotated[Pattern, _or_set(BACKGROUND, "processes")]
Owner = Annotated[
    str, Field(pattern=r"^@?[^\s:,@][^\s:,]*$"), _expecting('a user or group; write it like "alice" or "@developers"')
]
Uri = Annotated[
    str,
    Field(pattern=r"^[a-z][a-z0-9+]*://\S*$"),
    _expecting('a URI; write it like "qemu:///system" or "unix:///run/docker.sock"'),
]
Host = Annotated[
    str,
    Field(pattern=rf"^({_HOST})$"),
    _expecting('a host; write it like "kvm1.example", "192.0.2.7" or "[2001:db8::7]"'),
]
HostName = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,252}$"),
    _expecting("a host's name; use letters, digits, dots and dashes"),
]
KeyPrefix = Annotated[
    str, Field(pattern=r"^(/[A-Za-z0-9_.-]+)+$"), _expecting('a prefix of keys; write it like "/seamless"')
]
AbsolutePath = Annotated[Path, _read_by(_absolute_path), _AS_TEXT]
Network = Annotated[IPv4Network | IPv6Network, _read_by(_network), PlainSerializer(_show_network)]
ListenAddress = Annotated[str, _read_by(_listen_address)]
SshAddress = Annotated[str, _read_by(_ssh_address)]
EtcdUrl = Annotated[str, _read_by(_etcd_url)]
Reply = Annotated[ProbeReply, PlainValidator(_probe_reply), PlainSerializer(_show_probe_reply)]
Replies = Annotated[tuple[Reply, ...], _reading(lists.in_reply), _showing(lists.in_reply)]
LogLevel = Annotated[str, _one_of("debug", "info", "warning", "error")]
LogFormat = Annotated[str, _one_of("text", "json")]
StrategyName = Annotated[str, _one_of(*STRATEGIES)]
TenantKey = Annotated[str, _one_of(*TENANT_POLICY_KEYS)]
Copies = Annotated[str, _one_of("auto", "on", "off")]

_port = TypeAdapter(Port).validate_python
_http_status = TypeAdapter(
    Annotated[int, Field(ge=200, le=599), _expecting("an HTTP status; write 200 to 599")]
).validate_python
