"""What is left of a cause or a reason without the parts that differ each time, so that like ones can be counted."""

import re

WAITING = "waiting for idle_after to pass"
OFF = "automatic parking being off"
_DURATION = r"\d[\d.]*(?:ms|[dhms])(?:\d+[hms])*"
_GISTS = (
    (r"^(?:no use seen|idle for \S+$|the watch for idleness|it is being parked).*", WAITING),
    (r"^automatic parking is off.*", OFF),
    (rf"^(?:last used (?:just now|{_DURATION} ago), by |idle for \S+, but it must keep running for )", ""),
    (r"; (?:it parks after|the next try).*", ""),
    (r"(from \S+) port \d+ to port", r"\1 to port"),
    (r"from port \d+ to", "to"),
    (r"(CPU load|disk traffic) of \d\S*(?: \S+/s)?", r"\1"),
    (rf" in {_DURATION}$", " soon"),
    (rf" (?:for|by) {_DURATION}\b", ""),
)


def gist(text: str) -> str:
    for pattern, replacement in _GISTS:
        text = re.sub(pattern, replacement, text)
    return text
