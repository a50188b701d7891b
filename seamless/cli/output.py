"""How the commands print. Whatever the daemon sent may quote a guest, and so goes through `printable`."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from seamless.protocol.api import Finding, Progress
from seamless.protocol.codec import to_plain
from seamless.protocol.errors import SeamlessError
from seamless.protocol.text import printable

if TYPE_CHECKING:
    from rich.table import Table

_PIPE_COLUMNS = 10_000


def say(line: str) -> None:
    print(printable(line), flush=True)


def note(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def warn(findings: Iterable[Finding]) -> None:
    for finding in findings:
        note(f"warning: {finding.detail}; {finding.fix}")


def show_progress(progress: Progress) -> None:
    note(f"{progress.vm}: {progress.message}")


def print_json(value: object) -> None:
    """One line, in ASCII."""
    print(json.dumps(to_plain(value)), flush=True)


def print_error(error: SeamlessError, as_json: bool, vm: str | None = None) -> None:
    """A message may end in lines of a log. They are indented, so that none can pass for a message of its own."""
    if as_json:
        subject = {} if vm is None else {"name": vm}
        print_json({**subject, "error": {"kind": error.kind, "message": str(error)}})
    first, *rest = str(error).rstrip().split("\n")
    note(f"seamless: {first}" if vm is None or vm in first else f"seamless: {vm}: {first}")
    for line in rest:
        note(f"    {line}")


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> "Table":
    from rich.table import Table
    from rich.text import Text

    result = Table(box=None, pad_edge=False)
    for header in headers:
        result.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))  # A plain string would be read as markup.
    return result


def print_table(content: "Table") -> None:
    """In a pipe no row is wrapped, so that grep and awk see it whole."""
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS)
    with console.capture() as captured:
        console.print(content)
    for line in captured.get().splitlines():
        print(line.rstrip(), flush=True)
