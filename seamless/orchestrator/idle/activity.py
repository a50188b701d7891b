"""What a VM's samples add up to: when it was last used, and for what. Times are those of `time.monotonic`."""

from dataclasses import dataclass, field, replace

from seamless.config.quantities import about_size
from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.work import other_work, scheduled_jobs
from seamless.protocol.idle import Identify, Usage

_WINDOW_SECONDS = 15.0  # over which a blip of CPU or disk, such as a journal's flush, is averaged away


@dataclass(frozen=True)
class Use:
    at: float
    what: str  # a noun phrase
    who: Identify | None = None  # how the guest can be asked for the process behind it


def latest(*uses: Use | None) -> Use | None:
    return max(filter(None, uses), key=lambda use: use.at, default=None)


@dataclass(frozen=True)
class Heard:
    """The last of each kind of traffic so far."""

    use: Use | None = None  # that a peer began
    own: Use | None = None  # that the VM began. It is no use, but would not happen during a pause.
    passing: Use | None = None  # a scheduled job's, or that of a caller who has yet to log in


@dataclass(frozen=True)
class Sample:
    at: float
    usage: Usage
    traffic: Heard = field(default_factory=Heard)


def had_a_job(before: Usage, after: Usage) -> bool:
    """Whether a scheduled job ran between two samples. What the guest did meanwhile is taken for that job's work."""
    return before.jobs_ended != after.jobs_ended or any(scheduled_jobs(before)) or any(scheduled_jobs(after))


def terminal_use(sample: Sample) -> Use | None:
    idle_seconds, who = (
        sample.usage.login_idle_seconds,
        Identify(sample.usage.terminal) if sample.usage.terminal else None,
    )
    return None if idle_seconds is None else Use(sample.at - idle_seconds, "input or output on a terminal", who)


@dataclass(frozen=True)
class Load:
    start: float
    end: float
    cpu_seconds: float
    disk_bytes: int

    @classmethod
    def between(cls, before: Sample, after: Sample) -> "Load":
        cpu_seconds = after.usage.cpu_busy_seconds - before.usage.cpu_busy_seconds
        return cls(before.at, after.at, cpu_seconds, after.usage.disk_bytes - before.usage.disk_bytes)


@dataclass(frozen=True)
class Activity:
    """`Activity(sample.at, sample)` begins a watch, and `observe` continues it."""

    watched_since: float
    sample: Sample  # the newest
    guest_use: Use | None = None
    loads: tuple[Load, ...] = ()
    job_load: Use | None = None
    work: Use | None = None  # the last that was seen waiting, apart from scheduled jobs

    @property
    def last_use(self) -> Use | None:
        """None if there was none since the watch began."""
        use = latest(self.guest_use, self.sample.traffic.use, terminal_use(self.sample))
        return use if use and use.at >= self.watched_since else None

    @property
    def idle_since(self) -> float:
        use = self.last_use
        return use.at if use else self.watched_since

    @property
    def idle_seconds(self) -> float:
        return max(0.0, self.sample.at - self.idle_since)


def observe(activity: Activity, sample: Sample, settings: VmSettings) -> Activity:
    load = Load.between(activity.sample, sample)
    if load.cpu_seconds < 0 or load.disk_bytes < 0:
        return Activity(activity.watched_since, sample, Use(sample.at, "a restart of the guest or its agent"))
    if work := next(other_work(sample.usage, settings), None):
        activity = replace(activity, work=Use(sample.at, work))
    window_seconds = min(_WINDOW_SECONDS, settings.idle_after_seconds or _WINDOW_SECONDS)
    loads = tuple(each for each in activity.loads if each.end > sample.at - window_seconds)
    use = None
    if not had_a_job(activity.sample.usage, sample.usage):
        use = busy_with(loads := (*loads, load), window_seconds, settings)
    elif job_load := busy_with((load,), 0, settings):
        activity = replace(activity, job_load=job_load)
    if inhibitors := sample.usage.inhibitors:
        use = Use(sample.at, f"the inhibitor {inhibitors[0]}")
    return replace(activity, sample=sample, loads=loads, guest_use=use or activity.guest_use)


def busy_with(loads: tuple[Load, ...], window_seconds: float, settings: VmSettings) -> Use | None:
    """The average must be over the limit, so that a blip is no use; the newest load too, so that use ends on time."""
    newest = loads[-1]
    seconds, span = newest.end - newest.start, max(window_seconds, newest.end - loads[0].start)
    if seconds <= 0:
        return None
    cpu_percent = 100 * newest.cpu_seconds / seconds
    if min(cpu_percent, 100 * sum(load.cpu_seconds for load in loads) / span) > settings.busy_cpu_percent:
        return Use(newest.end, f"CPU load of {cpu_percent:.0f}%", Identify())
    disk_rate = newest.disk_bytes / seconds
    if min(disk_rate, sum(load.disk_bytes for load in loads) / span) > settings.busy_disk_bytes_per_second:
        return Use(newest.end, f"disk traffic of {about_size(disk_rate)}/s", Identify())
    return None
