"""Ranges of hours on some or all days of the week, in the host's time zone."""

import itertools
import re
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from typing import NamedTuple

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_EVERY_DAY = frozenset(range(7))
_CLOCK = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
_DASH = r"\s*(?:[-\N{EN DASH}]|\.\.)\s*"


class Hours(NamedTuple):
    start: time
    end: time  # on the next day, unless it is later than the start
    days: frozenset[int] = _EVERY_DAY  # on which it starts. Monday is 0.

    def __str__(self) -> str:
        runs = [list(run) for is_in, run in itertools.groupby(range(7), self.days.__contains__) if is_in]
        days = ",".join("-".join(_DAYS[day][:3].title() for day in sorted({run[0], run[-1]})) for run in runs)
        end = "24:00" if self.end == self.start else f"{self.end:%H:%M}"
        return f"{'' if self.days == _EVERY_DAY else days} {self.start:%H:%M}-{end}".strip()

    def _spans(self, now: datetime) -> Iterator[tuple[float, float]]:
        """In seconds from now, a change of summer time included."""
        for day in (now.astimezone().date() + timedelta(days) for days in range(-1, 9)):
            if day.weekday() in self.days:
                ends = datetime.combine(day + timedelta(self.end <= self.start), self.end)
                yield (
                    datetime.combine(day, self.start).timestamp() - now.timestamp(),
                    ends.timestamp() - now.timestamp(),
                )

    def begin_in_seconds(self, now: datetime) -> float:
        return next(begins for begins, _ in self._spans(now) if begins > 0)

    def include(self, now: datetime) -> bool:
        return any(begins <= 0 < ends for begins, ends in self._spans(now))


def parse_hours(text: str) -> Hours:
    match = re.fullmatch(rf"(\D*?)[\s:]*{_CLOCK}{_DASH}{_CLOCK}", text)
    if not match:
        examples = '"09:00-17:00" or "Mon-Fri 09:00-17:00"'
        raise ValueError(f'"{text}" is not a range of hours; write it like {examples}, on the 24-hour clock')
    start, end = time(int(match[2]) % 24, int(match[3])), time(int(match[4]) % 24, int(match[5]))
    days = frozenset(_parse_days(match[1])) or _EVERY_DAY
    if start == end and (days == _EVERY_DAY or match[4] != "24"):
        raise ValueError(f'"{text}" ends when it starts; to keep a VM awake all day, set idle_after to "off"')
    return Hours(start, end, days)


def _parse_days(text: str) -> Iterator[int]:
    for span in re.sub(_DASH, "-", text).replace(",", " ").split():
        first, _, last = span.partition("-")
        yield from (day % 7 for day in range(_day(first), _day(first) + (_day(last or first) - _day(first)) % 7 + 1))


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 2 and name.startswith(word.lower()):
            return number
    raise ValueError(f'"{word}" is not a day of the week; write days like "Mon-Fri" or "Sat,Sun"')
