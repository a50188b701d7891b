"""An ordinary process to graft. Its standard input is a TCP connection, and a second thread beats on its output."""

import ctypes
import mmap
import os
import signal
import struct
import sys
import threading
import time


def forbid_pause():
    """As a sandboxed server's filter would, on pain of death."""
    program = [(0x20, 0, 0, 0), (0x15, 0, 1, 34), (0x06, 0, 0, 0x80000000), (0x06, 0, 0, 0x7FFF0000)]
    steps = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(steps))) == 0


def beat():
    while True:
        os.write(1, b".")
        time.sleep(0.002)


if "filtered" in sys.argv:
    forbid_pause()
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.set_wakeup_fd(1)  # The handler shows itself even if the interpreter never gets to run.
page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
if "waiting" in sys.argv:
    threading.Thread(target=ctypes.CDLL(None).poll, args=(None, 0, 600_000), daemon=True).start()
if "threads" in sys.argv:
    threading.Thread(target=beat, daemon=True).start()
os.write(0, struct.pack("Q", ctypes.addressof(ctypes.c_char.from_buffer(page))))
if "elsewhere" in sys.argv:  # As a login's monitor, which holds the connection and waits for a pipe.
    ctypes.CDLL(None).poll(struct.pack("ihh", os.pipe()[0], 1, 0), 1, -1)
while True:
    try:
        os.read(0, 1)
        os.write(0, page[:1])
    except OSError:
        os.write(1, b"aborted")
        time.sleep(60)
