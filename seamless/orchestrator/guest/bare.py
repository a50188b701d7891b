"""Guests without our agent: one that is seen only from outside, and one that has qemu-guest-agent."""

import contextlib
import ipaddress
import os
import threading
import time
from collections.abc import Callable

from seamless.hypervisor.machine import Hardware, Machine
from seamless.linux import procfs
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.guest import Confirmation
from seamless.protocol.idle import Identify, Identity, IgnoreRules, Usage
from seamless.protocol.inventory import Firewall, Inventory
from seamless.service.workers import Workers

_STAMP_SECONDS = 8  # The kernel renews a terminal's time stamps no more often.
_FROZEN = "qemu-guest-agent has frozen its file systems, as for a snapshot"
_RIGHT_SECONDS, _ATTEMPTS = 0.5, 4
_HEAD_START = 4


class BareGuest(Guest):
    kind = "none"

    def __init__(self, hardware: Hardware, machine: Machine) -> None:
        super().__init__(hardware)
        self._machine = machine

    def check(self) -> None:
        if self.hardware.tsc_runs_on and self.hardware.offers_tsc:
            raise Refused(
                "its clock may be the TSC, which counts on through a pause, so that its watchdogs would fire at the "
                "wake; use --strategy squeeze, or `seamless agent install`, or take `invtsc` from its CPU"
            )

    def inventory(self) -> Inventory:
        obstacle = "it has no agent"
        return Inventory((), (), (), Firewall(filters=True, forwards=True), (), obstacle, self._inhibitors())

    def _inhibitors(self) -> tuple[str, ...]:
        return ()

    def usage(self, ignore: IgnoreRules) -> Usage:
        typed_at = []
        for console in self.hardware.consoles:
            with contextlib.suppress(OSError):
                typed_at.append(os.stat(console).st_mtime + _STAMP_SECONDS)
        return Usage(
            procfs.cpu_seconds(self.hardware.pid),
            self._machine.disk_bytes(),
            login_idle_seconds=max(0, time.time() - max(typed_at)) if typed_at else None,
            jobs=(),
            is_from_outside=True,
        )


class QemuAgentGuest(BareGuest):
    kind = "qemu-guest-agent"

    def __init__(self, hardware: Hardware, machine: Machine, has_failed: bool) -> None:
        """`has_failed` to set the clock at the last wake. It is tried again all the same."""
        super().__init__(hardware, machine)
        self.can = Capability.NONE if has_failed else Capability.CLOCK
        self._agent = machine.qemu_agent()
        self._is_confirmed = False
        self._setting: Callable[[], None] | None = None

    def _inhibitors(self) -> tuple[str, ...]:
        try:
            self._agent.lag_seconds()
        except SeamlessError as error:  # In a freeze it refuses all other commands.
            return (_FROZEN,) if "has been disabled" in str(error) else ()
        return ()

    def addresses(self) -> list[tuple[str, str]]:
        with contextlib.suppress(SeamlessError, ValueError):
            return [(mac, str(ipaddress.ip_address(each.partition("%")[0]))) for mac, each in self._agent.addresses()]
        return []

    def identify(self, request: Identify) -> Identity:
        users = self._agent.users() if request.port or request.terminal else []
        return Identity("perhaps a login", ", ".join(users)) if users else Identity()

    def confirm(self) -> Confirmation:
        """Nobody begins a snapshot in a brief run."""
        was_confirmed, self._is_confirmed = self._is_confirmed, True
        return Confirmation("" if was_confirmed else "".join(self._inhibitors()))

    def warm_up(self) -> None:
        with contextlib.suppress(SeamlessError):
            self._agent.lag_seconds()

    def set_clock(self, timeout_seconds: float) -> None:
        """The agent sets the clock at once, but answers only when it has written the RTC too, up to a second later.

        So it is first asked for the time, and then given a few times as long as that took.
        """
        if self.is_setting_clock:
            return
        self.is_setting_clock = True
        started, asked, done = time.monotonic(), threading.Event(), threading.Event()

        def correct() -> None:
            try:
                for _ in range(_ATTEMPTS):
                    self.has_right_time = abs(self._agent.lag_seconds()) < _RIGHT_SECONDS
                    asked.set()
                    if self.has_right_time:
                        return
                    with contextlib.suppress(SeamlessError):  # Without `hwclock` it fails, with the clock set.
                        self._agent.set_clock()
                    done.set()
            finally:
                self.is_setting_clock = False
                asked.set()
                done.set()

        self._setting = Workers().ahead("clock", correct)
        if asked.wait(timeout_seconds):
            done.wait(min((time.monotonic() - started) * _HEAD_START, timeout_seconds))

    def after_wake(self, parked_seconds: float, for_work: bool = False) -> None:
        if self._setting:
            with contextlib.suppress(SeamlessError):
                self._setting()
