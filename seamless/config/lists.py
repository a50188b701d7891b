"""Lists that are written as one text. Commas separate their items, but some kinds of item have commas of their own."""

import contextlib
import json
import re
import tomllib
from collections.abc import Callable, Sequence

# Whether the piece after a comma belongs to the item before it. Raises `ValueError` if that cannot be told.
Continues = Callable[[str, str], bool]
_NOTHING = ("none", "off", "false")
_OWN_NAME = re.compile(r"\s*(@\w+|/\S+: .*|/(etc/(ana)?cron|var/spool/).*|\S+\.(timer|service))\s*")


def split(text: str, continues: Continues) -> list[object]:
    """The text may also be a list as TOML has it, which leaves no doubt."""
    if text.startswith("["):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return list(tomllib.loads(f"items = {text}")["items"])
    items: list[str] = []
    for piece in text.split(","):
        if items and continues(items[-1], piece):
            items[-1] += f",{piece}"
        elif piece.strip():
            items.append(piece)
    return [item.strip() for item in items]


def at_every_comma(text: str) -> list[str]:
    """As the first release read a list. What it stored keeps that meaning where the text is now refused."""
    return [item.strip() for item in text.split(",") if item.strip()]


def is_nothing(items: Sequence[object]) -> bool:
    return len(items) == 1 and str(items[0]).strip().lower() in _NOTHING


def join(items: Sequence[str], continues: Continues) -> str:
    """What `split` reads back."""
    with contextlib.suppress(ValueError):
        if split(text := ", ".join(items), continues) == list(items):
            return text or "none"
    return json.dumps(list(items), ensure_ascii=False)


def never(_item: str, _piece: str) -> bool:
    return False


def in_hours(item: str, _piece: str) -> bool:
    """As in "Mon,Wed 08:00-18:00"."""
    return not re.search(r"\d", item)


def in_pattern(item: str, piece: str) -> bool:
    """Within brackets, or within the command of a cron job."""
    if item.rfind("[") > item.rfind("]"):
        return True
    if ": " not in item:
        if "{" in item:
            raise ValueError(f'a pattern has no braces, as in "{item.strip()},{piece}"; write each name out, or use *')
        return False
    if (
        _OWN_NAME.fullmatch(piece)
        or not piece.strip()
        or (item.endswith("*") and re.fullmatch(r"\s*[\w.@*-]+\s*", piece))
    ):
        return False
    if re.fullmatch(r" ?[A-Za-z*][\w.@*-]*", piece):
        raise _ambiguous(item, piece, "the command or another name")
    return True


def in_reply(item: str, piece: str) -> bool:
    """Within the body of "PORT:STATUS:BODY"."""
    if item.count(":") < 2 or re.match(r"\s*\d+:[2-5]\d\d(:|\s*$)", piece):
        return False
    if piece.strip().isdecimal():
        raise _ambiguous(item, piece, "the body or another port")
    return True


def _ambiguous(item: str, piece: str, readings: str) -> ValueError:
    apart, together = json.dumps([item.strip(), piece.strip()]), json.dumps([f"{item.strip()},{piece}"])
    return ValueError(f'"{piece.strip()}" could be part of {readings}; write a list, either {together} or {apart}')
