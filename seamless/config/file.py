"""Read the configuration file, and work out each VM's settings from it."""

import contextlib
import functools
import re
import socket
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from seamless.config.lists import at_every_comma
from seamless.config.settings import DaemonSettings, FleetSettings, SinkServerSettings, VmSettings
from seamless.config.values import Pattern, Patterns, key_name, likely
from seamless.protocol.errors import Refused

T = TypeVar("T")
DEFAULT_PATH = Path("/etc/seamless/seamless.toml")
CONFIG_VERSION = 1
_OBSERVED_IDLE_SECONDS = 900.0
_SINGLE_TABLES = ("daemon", "defaults", "sink_server", "fleet")
_TOP_LEVEL = ("version", *_SINGLE_TABLES, "vm")

_Table = tuple[str | int, ...]  # the way to a table from the top of the file, such as ("vm", 2)
_adapter = functools.cache(TypeAdapter)


@dataclass(frozen=True)
class _VmTable(VmSettings):
    match: Patterns[Pattern] = ()


_PLACES = {
    DaemonSettings: "the configuration's [daemon] table",
    VmSettings: "[defaults] or in a [[vm]] table",
    SinkServerSettings: "the configuration's [sink_server] table",
    FleetSettings: "the configuration's [fleet] table",
    _VmTable: "a [[vm]] table",
}


@dataclass(frozen=True)
class VmRule:
    """One `[[vm]]` table."""

    match: str  # one pattern or several, as text
    changes: Mapping[str, Any]  # by the field of `VmSettings`

    @functools.cached_property
    def patterns(self) -> tuple[str, ...]:
        return _read(_VmTable, {"match": self.match}, ()).match or (self.match,)

    def applies_to(self, name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in (self.match, *self.patterns))


@dataclass(frozen=True)
class Config:
    daemon: DaemonSettings = field(default_factory=DaemonSettings)
    defaults: VmSettings = field(default_factory=VmSettings)
    rules: tuple[VmRule, ...] = ()
    sink_server: SinkServerSettings = field(default_factory=SinkServerSettings)
    fleet: FleetSettings | None = None
    ambiguities: tuple[str, ...] = ()

    def for_vm(self, name: str, overrides: Mapping[str, str]) -> VmSettings:
        """The defaults, then each matching table in order, then the overrides of `seamless policy`."""
        changes: dict[str, Any] = {}
        for rule in self.rules:
            if rule.applies_to(name):
                changes.update(rule.changes)
        try:
            changes.update(_read_changes(VmSettings, overrides, ()))
        except _Mistake as mistake:
            raise Refused(str(mistake)) from None
        settings = replace(self.defaults, **changes) if changes else self.defaults
        if settings.observe_only and settings.idle_after_seconds is None:
            return replace(settings, idle_after_seconds=_OBSERVED_IDLE_SECONDS)
        return settings

    def sources(self, name: str) -> dict[str, str]:
        """The table that has the last word on each key that the file changes for this VM."""
        standard = describe(VmSettings())
        found = {key: "[defaults]" for key, value in describe(self.defaults).items() if value != standard[key]}
        for rule in (each for each in self.rules if each.applies_to(name)):
            found |= dict.fromkeys(map(key_name, rule.changes), f'[[vm]] match = "{rule.match}"')
        return found


class _Mistake(Exception):
    def __init__(self, table: _Table, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.table = table
        self.key = key


def load_config(path: Path | None) -> Config:
    """Without a path, the host's file if there is one. Raises `Refused`."""
    if path is None and not DEFAULT_PATH.exists():
        return Config()
    path = path or DEFAULT_PATH
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    except UnicodeDecodeError:
        raise Refused(f"{path} is not UTF-8 text, which TOML requires; save it as UTF-8") from None
    try:
        document = tomllib.loads(text)
        ambiguities = tuple(_settle_commas(document))
        return replace(_read_document(document), ambiguities=ambiguities)
    except tomllib.TOMLDecodeError as error:
        raise Refused(_syntax_message(path, text, error)) from None
    except _Mistake as mistake:
        raise Refused(f"{path}, line {_line_of(mistake, text)}: {mistake}") from None


def describe(settings: Any) -> dict[str, str]:
    """Each key of a table with its value, as the file and `seamless policy --set` take it."""
    return dict(_adapter(settings.__class__).dump_python(settings, by_alias=True))


def describe_rule(rule: VmRule) -> dict[str, str]:
    """Only the keys that the table sets."""
    shown = describe(VmSettings(**rule.changes))
    return {"match": rule.match, **{key: shown[key] for key in map(key_name, rule.changes)}}


def _settle_commas(document: dict[str, Any]) -> Iterator[str]:
    """A file of the first release must open, so a list that is ambiguous as text is only warned of."""
    rules = document.get("vm")
    tables = (document.get("defaults"), *(rules if isinstance(rules, list) else ()))
    for table in (each for each in tables if isinstance(each, dict)):
        for key, value in table.items():
            if isinstance(value, str) and "," in value:
                try:
                    _read(_VmTable, {key: value}, ())
                except _Mistake as mistake:
                    with contextlib.suppress(_Mistake):
                        _read(_VmTable, {key: at_every_comma(value)}, ())
                        table[key] = at_every_comma(value)
                        yield str(mistake)


def _read_document(document: dict[str, Any]) -> Config:
    _check_version(document.get("version", CONFIG_VERSION))
    for name, value in document.items():
        if name not in _TOP_LEVEL:
            raise _Mistake((), name, _unknown(name, _TOP_LEVEL))
        if name in _SINGLE_TABLES and not isinstance(value, dict):
            raise _Mistake((), name, f"this must be one table; write [{name}]")
        if name == "vm" and not (isinstance(value, list) and all(isinstance(table, dict) for table in value)):
            raise _Mistake((), name, 'this must be a list of tables; write [[vm]], and match = "NAME" below it')
    return Config(
        _read(DaemonSettings, document.get("daemon", {}), ("daemon",)),
        _read(VmSettings, document.get("defaults", {}), ("defaults",)),
        tuple(_read_rule(table, ("vm", index)) for index, table in enumerate(document.get("vm", []))),
        _read(SinkServerSettings, document.get("sink_server", {}), ("sink_server",)),
        _read_fleet(document["fleet"]) if "fleet" in document else None,
    )


def _read_fleet(table: dict[str, Any]) -> FleetSettings:
    fleet = _read(FleetSettings, {"name": socket.gethostname(), **table}, ("fleet",))
    if not fleet.etcd:
        raise _Mistake((), "fleet", 'this table names no etcd; add etcd = ["https://HOST:2379"], or remove the table')
    missing = [name for name in ("ca", "certificate", "key") if not getattr(fleet, name)]
    if missing and any(url.startswith("https:") for url in fleet.etcd):
        raise _Mistake(("fleet",), "etcd", f"https needs ca, certificate and key; add the path of {missing[0]}")
    return replace(fleet, address=fleet.address or fleet.name)


def _check_version(version: object) -> None:
    if not re.fullmatch("[1-9][0-9]{0,8}", str(version)):
        raise _Mistake((), "version", f"{version!r} is not a version; write version = {CONFIG_VERSION}")
    if int(str(version)) > CONFIG_VERSION:
        problem = f"the file is of version {version}, and this release reads up to {CONFIG_VERSION}; upgrade SEaMLESS"
        raise _Mistake((), "version", problem)


def _read_rule(table: dict[str, Any], where: _Table) -> VmRule:
    changes = _read_changes(_VmTable, table, where)
    if not table.get("match"):
        raise _Mistake(where, "match", 'this [[vm]] table names no VM; add match = "NAME", or a pattern like "web-*"')
    patterns, typed = changes.pop("match"), table["match"]
    return VmRule(typed.strip() if isinstance(typed, str) else describe(_VmTable(match=patterns))["match"], changes)


def _keys(kind: Any) -> dict[str, str]:
    """Each key with the name of its field."""
    return {key_name(each.name): each.name for each in fields(kind)}


def _read(kind: type[T], table: Mapping[str, object], where: _Table) -> T:
    try:
        settings: T = _adapter(kind).validate_python(table)  # type: ignore[arg-type]
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: list(table).index(str(each["loc"][0])))
        name, keys = str(first["loc"][0]), tuple(_keys(kind))
        problem = first["msg"].replace("Value error, ", "") if name in keys else _unknown(name, keys)
        raise _Mistake(where, name, problem) from None
    return settings


def _read_changes(kind: type[VmSettings], table: Mapping[str, object], where: _Table) -> dict[str, Any]:
    """Only the fields that the table sets."""
    settings = _read(kind, table, where)
    return {name: getattr(settings, name) for key, name in _keys(kind).items() if key in table}


def _unknown(name: str, choices: tuple[str, ...]) -> str:
    if place := next((place for kind, place in _PLACES.items() if name in _keys(kind)), None):
        return f"this key belongs in {place}"
    if name == "version":
        return "this key belongs at the top of the file, above the first table"
    return f"unknown key; {likely(key_name(name), choices)}"


def _line_of(mistake: _Mistake, text: str) -> int:
    """tomllib keeps no positions. The line is the one without whose key the document lacks that key."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if mistake.key in line:
            renamed = line.replace(mistake.key, f"{mistake.key}-renamed", 1)
            if f"{mistake.key}-renamed" in _table("\n".join([*lines[:index], renamed, *lines[index + 1 :]]), mistake):
                return index + 1
    headers = [number for number, line in enumerate(lines, 1) if re.match(r"\s*\[\[\s*vm\s*\]\]", line)]
    return next((line for index, line in enumerate(headers) if mistake.table == ("vm", index)), 1)


def _table(text: str, mistake: _Mistake) -> Any:
    try:
        table: Any = tomllib.loads(text)
        for step in mistake.table:
            table = table[step]
    except (tomllib.TOMLDecodeError, LookupError):
        return {}
    return table


def _syntax_message(path: Path, text: str, error: tomllib.TOMLDecodeError) -> str:
    lines = text.rstrip().split("\n")
    place = re.search(r"at line (\d+)", str(error))
    number = min(int(place[1]), len(lines)) if place else len(lines)
    line, problem = lines[number - 1].strip(), str(error).partition(" (at ")[0]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        fix = 'use straight quotes (") instead of curly ones'
    elif "\N{NO-BREAK SPACE}" in lines[number - 1]:
        fix = "replace the no-break space with a plain one"
    elif "overwrite" in problem or "twice" in problem:
        fix = "a key or table may appear only once; remove one of the two"
    elif unquoted := re.fullmatch(r"""([\w-]+)\s*[=:]\s*([^"'\[{#\s][^"#]*?)\s*(#.*)?""", line):
        fix = f'write {unquoted[1]} = "{unquoted[2]}"'
    else:
        fix = 'each line is a [table], key = "value" or a # comment'
    return f"{path}, line {number}: not valid TOML at {line[:80]!r} ({problem}); {fix}"
