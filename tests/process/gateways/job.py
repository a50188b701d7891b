"""A large foreground job that reports whether it was ever stopped or put in the background."""

import os
import signal

signals = []
for number in (signal.SIGCONT, signal.SIGTTIN, signal.SIGTTOU, signal.SIGHUP):
    signal.signal(number, lambda *_: signals.append(1))
ballast = os.urandom(64 << 20)
input("ready\n")
print(f"foreground={os.tcgetpgrp(0) == os.getpgrp()} signals={len(signals)}")
input()
