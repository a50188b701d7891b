"""The five time fields of a crontab line, by the rules of Vixie cron and its descendants."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_HORIZON_DAYS = 4 * 366  # reaches the next 29 February
# cronie picks some times in secret. It makes up for the last five minutes, so a look this often finds any of them.
LOOK_MINUTES = 4
_CLOCK_CHANGE = timedelta(hours=1)
_NEAR_SECONDS = 86400


@dataclass(frozen=True)
class CronTimes:
    minutes: tuple[int, ...]
    hours: tuple[int, ...]
    days: tuple[int, ...]
    months: tuple[int, ...]
    weekdays: tuple[int, ...]  # Sunday is 0
    either_day: bool  # Unless one of the two day fields starts with `*`, a match in either is enough.
    wildcard: bool  # Such a job runs again in the hour that repeats when summer time ends.

    @classmethod
    def parse(cls, fields: Sequence[str]) -> CronTimes:
        """Raises `ValueError` for what cron would reject."""
        minute, hour, day, month, weekday = fields
        return cls(
            minutes=_values(minute, 0, 59, secret_stride=LOOK_MINUTES),
            hours=_values(hour, 0, 23),
            days=_values(day, 1, 31),
            months=_values(month, 1, 12, _MONTHS),
            weekdays=tuple(number % 7 for number in _values(weekday, 0, 7, _WEEKDAYS)),
            either_day=not day.startswith("*") and not weekday.startswith("*"),
            wildcard=minute.startswith("*") or hour.startswith("*"),
        )

    def next_after(self, moment: float, zone: tzinfo) -> float | None:
        """In Unix time. None for a date that never comes."""
        start = datetime.fromtimestamp(moment, zone).replace(tzinfo=None)
        before, after = (datetime.fromtimestamp(moment + each, zone) for each in (-_NEAR_SECONDS, _NEAR_SECONDS))
        if before.utcoffset() != after.utcoffset():
            start = start.replace(minute=0) - _CLOCK_CHANGE  # A time that the clock has passed may still be to come.
        repeats: list[float] = []
        for local in self._matches_from(start):
            first, second = _instants(local, zone)
            if first > moment:
                return min([first, *repeats])
            if self.wildcard and second > moment:
                repeats.append(second)
        return None

    def _matches_from(self, start: datetime) -> Iterator[datetime]:
        first = start.toordinal()
        for day in filter(self._runs_on, map(date.fromordinal, range(first, first + _HORIZON_DAYS))):
            since = (start.hour, start.minute) if day.toordinal() == first else (0, 0)
            for hour in self.hours[bisect_left(self.hours, since[0]) :]:
                for minute in self.minutes[bisect_left(self.minutes, since[1]) if hour == since[0] else 0 :]:
                    yield datetime(day.year, day.month, day.day, hour, minute)

    def _runs_on(self, day: date) -> bool:
        if day.month not in self.months:
            return False
        by_date, by_weekday = day.day in self.days, day.isoweekday() % 7 in self.weekdays
        return (by_date or by_weekday) if self.either_day else (by_date and by_weekday)


def _instants(local: datetime, zone: tzinfo) -> tuple[float, float]:
    """The first and the last time that the clock shows `local`. Cron runs a skipped minute right after the gap."""
    while True:
        first, second = (local.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
        if first <= second:
            return first, second
        local += timedelta(minutes=1)


def _values(field: str, low: int, high: int, names: Sequence[str] = (), secret_stride: int = 1) -> tuple[int, ...]:
    def number(word: str) -> int:
        return names.index(word[:3]) + low if word[:3] in names else int(word)

    values: set[int] = set()
    for part in field.lower().split(","):
        span, slash, step = part.partition("/")
        if span == "*":
            first, last = low, high
        elif "~" in span:  # cronie picks one value of the range in secret, so any of them may be it.
            start, _, end = span.partition("~")
            first, last = number(start or str(low)), number(end or str(high))
        elif "-" in span:
            start, _, end = span.partition("-")
            first, last = number(start), number(end)
            if names is _WEEKDAYS and last == 0 < first:
                last = 7
        else:
            first = number(span)
            last = high if slash else first
        stride = int(step) if slash else 1
        if not low <= first <= last <= high or stride < 1:
            raise ValueError(f"{part} is not within {low}-{high}")
        values.update([*range(first, last, secret_stride), last] if "~" in span else range(first, last + 1, stride))
    return tuple(sorted(values))
