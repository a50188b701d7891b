"""The daemon's log on stderr, as text or as JSON lines. Log with `extra={"vm": name}` to name the VM."""

import json
import logging
import sys
from datetime import UTC, datetime

from seamless.protocol.text import printable


def configure_logging(level: str, format: str) -> None:
    """May be called again after a reload. Libraries stay at warnings, whose debug output would drown ours."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter())
    threshold = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(threshold, logging.WARNING), handlers=[handler], force=True)
    for package in ("seamless", "ryu_apps"):
        logging.getLogger(package).setLevel(threshold)


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        vm = getattr(record, "vm", None)
        subject = f"{vm}: " if vm else ""
        lines = [f"{_timestamp(record)} {record.levelname.lower():7} {subject}{record.getMessage()}"]
        if record.exc_info:
            # An exception may quote a guest. Behind the margin, none of its lines can pass for an entry.
            lines += [f"  | {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(printable, lines))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _timestamp(record), "level": record.levelname.lower(), "logger": record.name}
        if vm := getattr(record, "vm", None):
            entry["vm"] = printable(str(vm))
        entry["message"] = printable(record.getMessage())
        if record.exc_info:
            entry["exception"] = "\n".join(map(printable, self.formatException(record.exc_info).split("\n")))
        return json.dumps(entry)
