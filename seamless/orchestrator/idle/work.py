"""What a pause would hold up in a guest that shows no load. Each is a noun phrase."""

import math
from collections.abc import Iterator
from ipaddress import ip_address

from seamless.config.settings import VmSettings
from seamless.protocol.idle import Request, Usage
from seamless.protocol.text import printable

_MOST_CHARACTERS = 200


def scheduled_jobs(usage: Usage, within_seconds: float = math.inf) -> Iterator[str]:
    """Of timers, cron and `at`, if they began no longer ago than that."""
    return (_text(job.what) for job in usage.jobs or () if job.scheduled and job.age_seconds <= within_seconds)


def other_work(usage: Usage, settings: VmSettings, within_seconds: float = math.inf) -> Iterator[str]:
    """An overdue inhibitor, the jobs of logins, and requests that wait for their answers."""
    if usage.overdue_inhibitor:
        yield _text(usage.overdue_inhibitor)
    yield from (_text(job.what) for job in usage.jobs or () if not job.scheduled and job.age_seconds <= within_seconds)
    for request in usage.requests:
        if request.age_seconds <= within_seconds and _counts(request, settings):
            peer = f"{_text(request.peer.address)} port {request.peer.port}"
            ends = f"from {peer} to port {request.port}" if request.inbound else f"of its own to {peer}"
            yield f"a request {ends} that waits for its answer"


def _counts(request: Request, settings: VmSettings) -> bool:
    """SSH has no requests: either end may speak last."""
    if {request.port, request.peer.port}.intersection(settings.keepalive_ports):
        return False
    if not request.inbound and request.peer.port in settings.ignore_ports:
        return False
    try:
        return not any(ip_address(request.peer.address) in network for network in settings.ignore_sources)
    except ValueError:
        return True


def _text(from_guest: str) -> str:
    return printable(from_guest[:_MOST_CHARACTERS])
