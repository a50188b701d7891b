"""One copy under ptrace: sandboxed before its first instruction, run, halted and exported."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence

from ptrace.binding import ptrace_cont, ptrace_geteventmsg, ptrace_singlestep, ptrace_syscall
from ptrace.error import PtraceError

from seamless.linux import procfs, ptrace
from seamless.linux.memory import ProcessMemory
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import ProcessDelta, ProcessUpdate, Span
from seamless.protocol.tracer import Restored
from seamless.sink import calls
from seamless.sink.clock import Clock, timeout_of
from seamless.sink.confine import confine
from seamless.sink.delta import Baseline
from seamless.sink.sandbox import Network, Sandbox, Verdict
from seamless.sink.trial import Trial
from seamless.sink.vdso import divert_clocks

_MOST_VDSO_STEPS = 20_000
_TRAP_FLAG = 0x100
# Runtimes pause this briefly in the middle of their work. So many such waits may really pass after each input.
_BRIEF_NS, _MOST_BRIEF_WAITS = 1_000_000, 200


class Copy:
    def __init__(
        self,
        restored: Restored,
        datagram_inodes: Collection[int],
        inward: Sequence[Network],
        on_transfer: Callable[[int, bool], None],
        clock: Clock,
        update: ProcessUpdate | None = None,
    ) -> None:
        """`on_transfer` is told the socket's inode, and whether bytes were received rather than sent."""
        self.restored = restored
        self._on_transfer, self._clock = on_transfer, clock
        self._trial: Trial | None = None
        self._altered: dict[int, ptrace.Registers] = {}  # the threads whose timeouts were taken away, as they called
        self.waiting: dict[int, tuple[float, float]] = {}  # when each of those began to wait, and for how long
        self._brief_waits = 0
        self.tids = sorted(procfs.threads(restored.pid), key=_number_in_sink)
        self._halted: dict[int, ptrace.Registers] = {}
        self._running: set[int] = set()
        self.ended = False
        self._memory = ProcessMemory(restored.pid)
        try:
            self._zero_time_at = confine(restored, self.tids, self._memory, update)
            self._clock_code = divert_clocks(restored.pid, self._memory, restored.vdso)
            self._baseline = baseline = Baseline(restored, self._memory)
        except BaseException:
            self.kill()
            raise
        self._sandbox = Sandbox(restored, self._memory, datagram_inodes, inward, baseline.fixed, baseline.reserved)
        self._vdso = [restored.vdso, *(Span(each.start, each.end) for each in self._memory.areas() if each.from_kernel)]

    def find_heartbeats(self, blocking: Collection[int], deadline: float) -> dict[int, float] | None:
        """Before `start`. For each socket that it would send on with no input, after how many seconds.

        None if it has not come to rest by the deadline. `blocking` are the inodes of its blocking sockets.
        """
        threads = [ptrace.thread_state(tid, ptrace.registers(tid), tid) for tid in self.tids]
        pages = self._baseline.contents()
        self._trial = trial = Trial(self._clock, self._sandbox, self._memory, blocking)
        self.start()
        came_to_rest = self._try_out(trial, deadline)
        while trial.held and not self.ended:
            trial.release_soonest()
        self.halt()
        if self.ended:
            raise SeamlessError("its copy ended before it was started")
        self._baseline.put_back(pages)
        for thread in threads:
            ptrace.set_thread_state(thread)
        self._trial, self._halted, self._brief_waits, self._clock.skipped_ns = None, {}, 0, 0
        return trial.heartbeats if came_to_rest else None

    def _try_out(self, trial: Trial, deadline: float) -> bool:
        still_looks = 0  # One could miss a thread that another has just woken.
        while still_looks < 2 and time.monotonic() < deadline and not self.ended:
            stops = [(tid, *os.waitpid(tid, os.WNOHANG | ptrace.WAIT_ALL)) for tid in self._running]
            for tid, stopped, status in stops:
                if stopped:
                    self.handle(tid, status)
            free = self._running - set(trial.held)
            # A wait whose timeout was cut to nothing still sleeps, for the kernel's timer slack.
            is_returning = any(tid in self._altered and tid not in self.waiting for tid in free)
            if any(stopped for _, stopped, _ in stops) or is_returning or not procfs.are_all(free, "S"):
                still_looks = 0
            elif trial.has_due():
                trial.release_soonest()
            else:
                still_looks += 1
            os.sched_yield()
        return still_looks == 2

    def is_at_rest(self) -> bool:
        """Whether no thread runs, or waits for a CPU, the disk or the tracer."""
        return procfs.are_all(self._running, "S")

    def start(self) -> None:
        self._running = set(self.tids)
        for tid in self.tids:
            ptrace_cont(tid)

    def handle(self, tid: int, status: int, halting: bool = False) -> str:
        """Deal with a thread's stop. Returns what it tried, if that must stop the copy."""
        if not os.WIFSTOPPED(status):
            self._running.discard(tid)
            self.ended = True
            return "was killed, perhaps for lack of memory"
        registers, event, attempt = ptrace.registers(tid), status >> 16, ""
        if called := self._altered.pop(tid, None):  # The wait is over, or is interrupted.
            self.waiting.pop(tid, None)
            called.rax, registers = registers.rax, called
            ptrace.set_registers(tid, registers)
        name = calls.NAMES.get(registers.orig_rax, f"system call {registers.orig_rax}")
        if event == ptrace.EVENT_SECCOMP:
            if ptrace_geteventmsg(tid) == calls.FOREIGN_ENTRY:
                name = "the 32-bit system call entry"
            if not halting and self._admit(tid, name, registers):
                return ""
            attempt = f"called {name}"
            registers.rewind()
        elif os.WSTOPSIG(status) == ptrace.SYSCALL_STOP:
            if registers.rax == 2**64 - errno.EFAULT:
                attempt = f"gave {name} a buffer in shared memory"
                registers.rewind()
            elif not called:
                self._note_result(name, registers)
        elif event != ptrace.EVENT_STOP:
            fault = os.WSTOPSIG(status) == signal.SIGSEGV
            attempt = "touched shared memory" if fault else f"got a signal ({signal.strsignal(os.WSTOPSIG(status))})"
        if attempt or halting:
            registers.settle()
            self._halted[tid] = registers
            self._running.discard(tid)
        else:
            ptrace_cont(tid)
        return attempt

    def _admit(self, tid: int, name: str, registers: ptrace.Registers) -> bool:
        try:
            verdict = self._judge(name, registers.arguments, self.tids.index(tid))
            if verdict.runs and name in calls.WAITS:
                self._alter_timeout(tid, name, registers)
        except OSError:  # A bad pointer, which is for the guest to refuse.
            return False
        if verdict.answer is not None:
            registers.orig_rax, registers.rax = ptrace.NO_CALL, verdict.answer
            ptrace.set_registers(tid, registers)
        elif not verdict.runs:
            return False
        go_on = ptrace_syscall if verdict.watch_result or tid in self._altered else ptrace_cont
        self._trial.resume(tid, go_on) if self._trial else go_on(tid)
        return True

    def _judge(self, name: str, arguments: Sequence[int], thread: int) -> Verdict:
        if name in calls.CLOCKS and not self._sandbox.points_into_shared_memory(name, arguments):
            return Verdict(answer=self._clock.answer(name, arguments, self._memory))
        return (self._trial or self._sandbox).judge(name, arguments, thread)

    def _alter_timeout(self, tid: int, name: str, registers: ptrace.Registers) -> None:
        if not (timeout := timeout_of(name, registers.arguments, self._memory, self._clock)):
            return
        called = ptrace.Registers.from_buffer_copy(registers)
        if self._trial and self._trial.skip(timeout.in_ns):
            registers.set_argument(timeout.argument, self._zero_time_at if timeout.is_pointer else 0)
        elif not timeout.in_ns or (timeout.in_ns <= _BRIEF_NS and self._brief_waits < _MOST_BRIEF_WAITS):
            self._brief_waits += 1
            return
        else:
            self.waiting[tid] = time.monotonic(), timeout.in_ns / 1e9
            if name in calls.SLEEPS:
                registers.orig_rax = calls.NUMBERS["pause"]
            else:
                registers.set_argument(timeout.argument, 0 if timeout.is_pointer else 2**64 - 1)
        self._altered[tid] = called
        ptrace.set_registers(tid, registers)

    def _note_result(self, name: str, registers: ptrace.Registers) -> None:
        if name == "brk":
            self._sandbox.brk = registers.rax
        elif registers.rax < 2**63:
            self._brief_waits = 0
            self._on_transfer(self._sandbox.sockets[registers.rdi % 2**32], name in calls.RECEIVES)

    def halt(self) -> None:
        """Stop every thread for good."""
        for tid in self._running:
            with contextlib.suppress(ProcessLookupError):
                ptrace.interrupt(tid)
        # The leader last: if the copy is dying, its end is not reported before that of the others.
        for tid in sorted(self._running, key=lambda tid: tid == self.restored.pid):
            try:
                self.handle(tid, self._next_status(tid), halting=True)
            except (OSError, PtraceError):
                self.ended = True
        self._running.clear()

    def _next_status(self, tid: int) -> int:
        """A killed leader is not reported until the threads that were halted before it have been reaped."""
        halted = set(self._halted) - {self.restored.pid} if tid == self.restored.pid else set()
        while not (found := os.waitpid(tid, ptrace.WAIT_ALL | (os.WNOHANG if halted else 0)))[0]:
            halted = {each for each in halted if not os.waitpid(each, ptrace.WAIT_ALL | os.WNOHANG)[0]}
            os.sched_yield()
        return found[1]

    def export(self) -> ProcessDelta:
        if self.ended:
            raise SeamlessError(f"the copy of {self.restored.name} was killed")
        threads = tuple(
            ptrace.thread_state(tid, self._outside_vdso(tid), original)
            for tid, original in zip(self.tids, self.restored.tids, strict=True)
        )
        areas = self._memory.areas()
        pages = self._baseline.changed_pages(areas)
        replayed = (
            *self._baseline.layout_calls(areas, self._sandbox.brk),
            *self._baseline.watch_calls(),
            *self._sandbox.replayed_calls(),
        )
        return ProcessDelta(threads, replayed, tuple(pages), b"".join(pages.values()))

    def _outside_vdso(self, tid: int) -> ptrace.Registers:
        """The guest's vDSO is other code than this kernel's, so a thread must finish what it began in there."""
        registers = self._halted[tid]
        if code := next((each for each in self._clock_code if each.start <= registers.rip < each.end), None):
            registers.rip = code.start  # It has not read the clock yet, and does that at home.
            return registers
        for _ in range(_MOST_VDSO_STEPS):
            if not any(area.start <= registers.rip < area.end for area in self._vdso):
                return registers
            ptrace.set_registers(tid, registers)
            ptrace_singlestep(tid)
            if ptrace.wait(tid) >> 16 == ptrace.EVENT_SECCOMP:
                break
            registers = ptrace.registers(tid)
            registers.eflags &= ~_TRAP_FLAG
            registers.settle()
        raise SeamlessError(f"the copy of {self.restored.name} could not be stopped outside the kernel's clock code")

    def kill(self) -> None:
        """The tracer's loop collects the threads' ends."""
        if self.tids:
            if not self.ended:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.restored.pid, signal.SIGKILL)
            self._memory.close()
        self.tids, self._running, self.ended = [], set(), True


def _number_in_sink(tid: int) -> int:
    return int(procfs.fields(f"/proc/{tid}/status")["NSpid"].split()[-1])
