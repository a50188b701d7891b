"""What the host has noticed of a VM's present boot."""

from dataclasses import dataclass

VIEWER = "somebody at its graphical console"


@dataclass
class Signs:
    viewers: int | None = None  # connections to its graphical console; None until they are counted
    refuses_time: bool = False  # Its qemu-guest-agent failed to set the clock at the last wake.
    corrects_clock: bool = False  # Its lag has reached the limit, and has yet to be made up.
    asked_time_at: float | None = None  # on the monotonic clock, of its last NTP request since it woke
