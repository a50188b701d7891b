"""What a VM's samples add up to: when it was last used, and for what. Times are those of `time.monotonic`."""

from dataclasses import dataclass, replace

from seamless.config.quantities import about_size
from seamless.config.settings import VmSettings
from seamless.protocol.idle import Usage

_WINDOW_SECONDS = 15.0  # over which a blip of CPU or disk, such as a journal's flush, is averaged away


@dataclass(frozen=True)
class Use:
    at: float
    what: str  # a noun phrase


def latest(*uses: Use | None) -> Use | None:
    return max(filter(None, uses), key=lambda use: use.at, default=None)


@dataclass(frozen=True)
class Sample:
    at: float
    usage: Usage
    traffic: Use | None = None  # the last use of the network so far


def terminal_use(sample: Sample) -> Use | None:
    idle_seconds = sample.usage.login_idle_seconds
    return None if idle_seconds is None else Use(sample.at - idle_seconds, "input or output on a terminal")


@dataclass(frozen=True)
class _Load:
    start: float
    end: float
    cpu_seconds: float
    disk_bytes: int


@dataclass(frozen=True)
class Activity:
    """`Activity(sample.at, sample)` begins a watch, and `observe` continues it."""

    watched_since: float
    sample: Sample  # the newest
    guest_use: Use | None = None
    loads: tuple[_Load, ...] = ()

    @property
    def last_use(self) -> Use | None:
        """None if there was none since the watch began."""
        use = latest(self.guest_use, self.sample.traffic, terminal_use(self.sample))
        return use if use and use.at >= self.watched_since else None

    @property
    def idle_since(self) -> float:
        use = self.last_use
        return use.at if use else self.watched_since

    @property
    def idle_seconds(self) -> float:
        return max(0.0, self.sample.at - self.idle_since)


def observe(activity: Activity, sample: Sample, settings: VmSettings) -> Activity:
    before = activity.sample
    cpu_seconds = sample.usage.cpu_busy_seconds - before.usage.cpu_busy_seconds
    disk_bytes = sample.usage.disk_bytes - before.usage.disk_bytes
    if cpu_seconds < 0 or disk_bytes < 0:
        return Activity(activity.watched_since, sample, Use(sample.at, "a restart of the guest or its agent"))
    window_seconds = min(_WINDOW_SECONDS, settings.idle_after_seconds or _WINDOW_SECONDS)
    loads = (
        *(load for load in activity.loads if load.end > sample.at - window_seconds),
        _Load(before.at, sample.at, cpu_seconds, disk_bytes),
    )
    what = _busy_with(loads, window_seconds, settings)
    if inhibitors := sample.usage.inhibitors:
        what = f"the inhibitor {inhibitors[0]}"
    return replace(activity, sample=sample, loads=loads, guest_use=Use(sample.at, what) if what else activity.guest_use)


def _busy_with(loads: tuple[_Load, ...], window_seconds: float, settings: VmSettings) -> str | None:
    """The average must be over the limit, so that a blip is no use; the newest load too, so that use ends on time."""
    newest = loads[-1]
    seconds, span = newest.end - newest.start, max(window_seconds, newest.end - loads[0].start)
    if seconds <= 0:
        return None
    cpu_percent = 100 * newest.cpu_seconds / seconds
    if min(cpu_percent, 100 * sum(load.cpu_seconds for load in loads) / span) > settings.busy_cpu_percent:
        return f"CPU load of {cpu_percent:.0f}%"
    disk_rate = newest.disk_bytes / seconds
    if min(disk_rate, sum(load.disk_bytes for load in loads) / span) > settings.busy_disk_bytes_per_second:
        return f"disk traffic of {about_size(disk_rate)}/s"
    return None
