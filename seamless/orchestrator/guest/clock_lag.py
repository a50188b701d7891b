"""How far parks have put back the wall clock of a guest in which nothing can be asked to set it."""

import time
from dataclasses import dataclass

from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.network.frames import Kind, Packet
from seamless.orchestrator.guest.signs import Signs
from seamless.orchestrator.store.journal import Journal

_SPENT_SHARE = 0.9  # The rest would not be worth a park.
_NTP_PORT, _NTP_BYTES, _NTP_EPOCH = 123, 48, 2_208_988_800
_PLAUSIBLE_SECONDS = 3600
_SLEW = 1 / 12  # chrony's


@dataclass(frozen=True)
class ClockLag:
    journal: Journal
    uuid: str
    name: str
    signs: Signs

    @property
    def seconds(self) -> float:
        return self.journal.history(self.uuid).clock_lag_seconds

    def set(self, seconds: float) -> None:
        if self.seconds != seconds:
            self.journal.change_history(self.uuid, self.name, clock_lag_seconds=seconds)

    def is_spent(self, settings: VmSettings) -> bool:
        return (
            settings.max_clock_lag_seconds is not None and self.seconds >= settings.max_clock_lag_seconds * _SPENT_SHARE
        )

    def needs_correction(self, settings: VmSettings) -> bool:
        """From when it is spent until little of it is left."""
        most, signs = settings.max_clock_lag_seconds, self.signs
        is_left = most is not None and self.seconds > most * (1 - _SPENT_SHARE)
        signs.corrects_clock = self.is_spent(settings) or (signs.corrects_clock and is_left)
        return signs.corrects_clock

    def overhear(self, sent: Packet, at: float) -> None:
        """An NTP request has the guest's time, unless its sender hides that. It is then taken to slew its clock."""
        if sent.kind is not Kind.UDP or sent.destination_port != _NTP_PORT or len(sent.payload) < _NTP_BYTES:
            return
        sent_at = time.time() - (time.monotonic() - at)
        told_lag = (sent_at + _NTP_EPOCH - int.from_bytes(sent.payload[40:48]) / 2**32 + 2**31) % 2**32 - 2**31
        before, self.signs.asked_time_at = self.signs.asked_time_at, at
        if abs(told_lag) < self.seconds + _PLAUSIBLE_SECONDS:
            self.set(min(self.seconds, abs(round(told_lag))))
        elif before is not None:
            self.set(max(0, self.seconds - (at - before) * _SLEW))

    def left_seconds(self, settings: VmSettings) -> float | None:
        """For which it may be paused. Only a command parks it once they are spent, and that gives it as many again."""
        most = settings.max_clock_lag_seconds
        return most if most is None or self.is_spent(settings) else most - self.seconds

    def describe(self) -> str:
        return f"its clock, which parks have put back by {show_duration(round(self.seconds))}"
