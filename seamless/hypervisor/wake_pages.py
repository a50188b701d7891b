"""The parts of a guest's RAM that its last wakes used, which are read from disk while its QEMU starts."""

import contextlib
import os
from array import array
from pathlib import Path

from seamless.hypervisor.ram_file import ram_area
from seamless.linux.memory import RESIDENT, page_runs

_PIECE_BYTES = 64 << 10  # The kernel maps this much around each fault, so no less can be told apart.
_MOST_PIECES = 4096
_WAKES = 3  # that a piece is read for after its last use
_LONGEST_READ_BYTES = 128 << 10  # The kernel cuts longer advice down to the device's limit.


def _read(path: Path) -> dict[int, int]:
    """By piece, for how many more wakes."""
    with contextlib.suppress(OSError, ValueError):
        return dict(divmod(each, _WAKES + 1) for each in array("Q", path.read_bytes()))
    return {}


def note(path: Path, pid: int, ram_bytes: int) -> None:
    """While only what a wake needs is mapped."""
    if not (area := ram_area(pid, ram_bytes)):
        return
    pieces = {piece: wakes - 1 for piece, wakes in _read(path).items() if wakes > 1}
    with contextlib.suppress(OSError):  # The VM has ended, or the disk is full. The next wake is only slower.
        for start, end in page_runs(pid, [area], RESIDENT):
            first, last = (start - area.start) // _PIECE_BYTES, (end - 1 - area.start) // _PIECE_BYTES
            pieces |= dict.fromkeys(range(first, last + 1), _WAKES)
            if len(pieces) > 2 * _MOST_PIECES:  # That is no wake's.
                return
        kept = sorted(pieces, key=pieces.__getitem__, reverse=True)[:_MOST_PIECES]
        path.write_bytes(array("Q", (piece * (_WAKES + 1) + pieces[piece] for piece in kept)).tobytes())


def fetch(path: Path, ram: Path) -> None:
    runs: list[list[int]] = []
    for offset in sorted(piece * _PIECE_BYTES for piece in _read(path)):
        if runs and sum(runs[-1]) == offset and runs[-1][1] < _LONGEST_READ_BYTES:
            runs[-1][1] += _PIECE_BYTES
        else:
            runs.append([offset, _PIECE_BYTES])
    with contextlib.suppress(OSError, OverflowError), ram.open("rb") as file:
        for offset, length in runs:
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)
