"""What is left of a cause or a reason without the parts that differ each time, so that like ones can be counted."""

import re

WAITING = "waiting for idle_after to pass"
OFF = "automatic parking being off"
_DURATION = r"\d[\d.]*(?:ms|[dhms])(?:\d+[hms])*"
_PORTS = re.compile(r" port (\d{1,5})( (?:to|on)(?: \S+)?) port (\d{1,5})\b")
_GISTS = (
    (r"^(?:no use seen|idle for \S+$|the watch for idleness|it is being parked).*", WAITING),
    (r"^automatic parking is off.*", OFF),
    (rf"^(?:last used (?:just now|{_DURATION} ago), by |idle for \S+, but it must keep running for )", ""),
    (r"; (?:it parks after|the next try).*| \(its copy .*", ""),
    (r"(CPU load|disk traffic) of \d\S*(?: \S+/s)?", r"\1"),
    (rf" in {_DURATION}$", " soon"),
    (rf" (?:for|by) {_DURATION}\b", ""),
)


def gist(text: str) -> str:
    for pattern, replacement in _GISTS:
        text = re.sub(pattern, replacement, text)
    return _PORTS.sub(_without_clients_port, text).replace("from to ", "to ").removesuffix(" to")


def _without_clients_port(found: re.Match[str]) -> str:
    """That is the higher of the two, as a rule."""
    first, between, second = found.groups()
    if int(first) < int(second):
        return f" port {first}{between}"
    return f"{between} port {second}"
