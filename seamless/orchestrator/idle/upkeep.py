"""After a wake for upkeep, such as a tunnel's handshake, decide from one short look whether to park again."""

from dataclasses import dataclass
from datetime import datetime

from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.activity import Sample, Use, latest, terminal_use
from seamless.orchestrator.idle.policy import Decision, obstacle
from seamless.protocol.text import printable

LOOK_SECONDS = 1.0
LOOKING = "it woke for upkeep, and parks again unless a short look shows use"
# A wake and its catching up are load too. Only a core that stays saturated for longer than they take is work.
_SATURATED_PERCENT = 80.0
_CATCH_UP_SECONDS = 5.0


@dataclass(frozen=True)
class Rest:
    """A stretch without use, which goes on through wakes for upkeep."""

    idle_since: float
    parked_seconds: float = 0.0
    woke_at: float = 0.0


@dataclass(frozen=True)
class Look:
    began_at: float
    before: Sample
    after: Sample

    @property
    def cpu_percent(self) -> float:
        seconds = max(LOOK_SECONDS, self.after.at - self.before.at)
        return 100 * (self.after.usage.cpu_busy_seconds - self.before.usage.cpu_busy_seconds) / seconds

    def saturated(self, settings: VmSettings) -> bool:
        return self.cpu_percent > max(_SATURATED_PERCENT, settings.busy_cpu_percent)

    def use(self, rest: Rest, settings: VmSettings) -> Use | None:
        working = self.saturated(settings) and self.after.at - self.began_at >= _CATCH_UP_SECONDS
        work = Use(self.after.at, f"CPU load of {self.cpu_percent:.0f}%") if working else None
        use = latest(self.after.traffic, terminal_use(self.after), work)
        # A terminal's stamp is in whole seconds.
        return use if use and use.at >= rest.woke_at - 1 else None


def decide_after_upkeep(look: Look, rest: Rest, settings: VmSettings, now: datetime, name: str) -> Decision:
    """A finite `wait_seconds` asks for another look. Due work is left to the alarm that each park sets."""
    if reason := obstacle(look.after.usage, settings, now, name):
        return Decision(False, reason)
    if use := look.use(rest, settings):
        return Decision(False, f"it woke for upkeep, and was then used, by {printable(use.what)[:500]}")
    if look.saturated(settings):
        return Decision(False, LOOKING, LOOK_SECONDS)
    idle = show_duration(round(look.after.at - rest.idle_since))
    return Decision(True, f"idle for {idle}, apart from upkeep", 0, quiet=True)
