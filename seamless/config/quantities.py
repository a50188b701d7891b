"""Durations and sizes as people write them. What could mean two things raises a `ValueError` that gives the fix."""

import re
from fractions import Fraction

_NUMBER = r"(\d{1,15}(?:\.\d{1,9})?|\.\d{1,9})"
_DURATION_PART = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*", re.IGNORECASE)
_SIZE = re.compile(rf"{_NUMBER}\s*([a-z]+)", re.IGNORECASE)
_SECONDS = {
    spelling: seconds
    for spellings, seconds in (
        ("ms msec millisecond milliseconds", Fraction(1, 1000)),
        ("s sec secs second seconds", Fraction(1)),
        ("m min mins minute minutes", Fraction(60)),
        ("h hr hrs hour hours", Fraction(3600)),
        ("d day days", Fraction(86400)),
        ("w week weeks", Fraction(7 * 86400)),
    )
    for spelling in spellings.split()
}
_LONGEST_SECONDS = 366 * 86400
# As in libvirt: M and MiB are powers of 1024, and MB is a power of 1000.
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_duration(text: str) -> float:
    """Seconds, from `90s`, `15 min` or `1h30m`."""
    text = text.strip()
    if text == "0":
        return 0.0
    _refuse_ambiguous_number(text, f'"{text}s" or "{text}min"')
    if re.fullmatch(rf"{_NUMBER}\s*M", text):
        raise ValueError(f'"{text}" could be minutes or months; write "{text[:-1]}min"')
    parts = _DURATION_PART.findall(text)
    units = [_SECONDS.get(unit.lower(), Fraction(0)) for _, unit in parts]
    if not parts or _DURATION_PART.sub("", text) or not all(units) or units != sorted(set(units), reverse=True):
        raise ValueError(f'"{text}" is not a duration; write it like "90s", "15 min" or "1h30m"')
    seconds = float(sum(Fraction(number) * unit for (number, _), unit in zip(parts, units, strict=True)))
    if seconds > _LONGEST_SECONDS:
        raise ValueError(f'"{text}" is longer than a year; write a shorter duration')
    return seconds


def parse_size(text: str) -> int:
    """Bytes, from `512M` or `2 GiB`."""
    text = text.strip()
    if text == "0":
        return 0
    _refuse_ambiguous_number(text, f'"{text} MiB" or "{text} B"')
    match = _SIZE.fullmatch(text)
    if not match or match[2].lower() not in _BYTES:
        raise ValueError(f'"{text}" is not a size; write it like "512M" or "2 GiB"')
    number, unit = match.groups()
    if re.fullmatch("[KMGT]i?b", unit):
        raise ValueError(f'"{text}" could be bits or bytes; write "{number} {unit[0]}iB"')
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", number):
        raise ValueError(f'the point in "{text}" could mark decimals or thousands; write it without three decimals')
    return round(Fraction(number) * _BYTES[unit.lower()])


def _refuse_ambiguous_number(text: str, with_units: str) -> None:
    if text.startswith(("-", "\N{MINUS SIGN}")):
        raise ValueError(f'"{text}" is negative; write a positive amount')
    if re.search(r"\d,\d", text):
        raise ValueError(f'the comma in "{text}" could mark decimals or thousands; write 1.5 or 1500')
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} has no unit; write {with_units}")


def show_duration(seconds: float) -> str:
    """To the millisecond, in a form that `parse_duration` reads."""
    rest, words = round(seconds * 1000), ""
    for unit in "dhm":
        count, rest = divmod(rest, int(_SECONDS[unit]) * 1000)
        words += f"{count}{unit}" if count else ""
    return words + (f"{rest / 1000:g}s" if rest or not words else "")


def show_size(size_bytes: int) -> str:
    """Exactly, in a form that `parse_size` reads."""
    for unit in ("TiB", "GiB", "MiB", "KiB", "TB", "GB", "MB", "KB"):
        count, rest = divmod(size_bytes, _BYTES[unit.lower()])
        if count and not rest:
            return f"{count} {unit}"
    return f"{size_bytes} B"


def about_size(size_bytes: float) -> str:
    """Rounded, for a sentence."""
    for unit in ("GiB", "MiB", "KiB"):
        if size_bytes >= _BYTES[unit.lower()]:
            return f"{round(size_bytes / _BYTES[unit.lower()], 1):g} {unit}"
    return f"{size_bytes:.0f} B"
