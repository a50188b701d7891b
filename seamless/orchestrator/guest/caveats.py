"""What a park cannot do for a guest without our agent. Each is a cause, then a semicolon, then what covers it."""

from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.orchestrator.guest.bare import BareGuest, QemuAgentGuest

_TIMERS = (
    "its timers and cron jobs cannot be seen, and wait until it is awake; "
    "give them time with max_park or awake_hours, or run `seamless agent install {}`"
)


def caveats(name: str, kind: str, settings: VmSettings, lag_seconds: float) -> tuple[str, ...]:
    if kind not in (BareGuest.kind, QemuAgentGuest.kind):
        return ()
    if kind == QemuAgentGuest.kind and not lag_seconds:
        return (_TIMERS.format(name),)
    so_far = f" (by {show_duration(round(lag_seconds))} so far)" if lag_seconds >= 1 else ""
    most = settings.max_clock_lag_seconds
    bound = f"at {show_duration(most)} it runs on, squeezed, until NTP has corrected that" if most else "without end"
    clock = f"nothing in it can be asked to set its clock, so a park puts that back{so_far}: {bound}"
    cure = "install qemu-guest-agent in it" if kind == BareGuest.kind else "let its qemu-guest-agent run guest-set-time"
    return (f"{clock}; {cure}", _TIMERS.format(name))
