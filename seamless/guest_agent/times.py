"""Durations and moments, as the guest's users write and read them."""

from __future__ import annotations

import re
import time

LONGEST_SECONDS = 366 * 86400

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*", re.IGNORECASE)
_SECONDS = {
    spelling: seconds
    for spellings, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for spelling in spellings.split()
}


def parse_duration(text: str) -> float:
    """Seconds, from `90s`, `15 min` or `1h30m`. Raises a `ValueError` that gives the fix."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} has no unit; write {text}h or {text}min")
    if re.fullmatch(rf"{_NUMBER}\s*M", text):
        raise ValueError(f"{text!r} could be minutes or months; write {text[:-1].strip()}min")
    parts = _PART.findall(text)
    units = [_SECONDS.get(unit.lower(), 0) for _, unit in parts]
    if not parts or _PART.sub("", text) or not all(units) or units != sorted(set(units), reverse=True):
        raise ValueError(f"{text!r} is not a duration; write it like 45min, 8h or 1h30m")
    seconds = sum(float(number) * unit for (number, _), unit in zip(parts, units))
    if not 1 <= seconds <= LONGEST_SECONDS:
        raise ValueError(f"{text!r} is not between a second and a year")
    return seconds


def duration(seconds: float) -> str:
    """In its largest unit and the next one."""
    if seconds < 10:
        return f"{round(max(0.0, seconds), 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "min"), (rest, "s")]
    while not parts[0][0]:
        del parts[0]
    return " ".join(f"{count} {unit}" for count, unit in parts[:2] if count)


def moment(unix_time: float) -> str:
    """With its zone, since the host, the guest and a login may each have their own."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_time))
