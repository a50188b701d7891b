"""The agent is killed at each step of a graft or a checkpoint."""

import errno
import itertools
import os
import signal
from functools import partial

import pytest

from seamless.guest_agent import graft, groups, readiness, requests
from seamless.guest_agent.injection import Site
from seamless.linux import procfs, ptrace, sockets
from seamless.linux.memory import ProcessMemory
from seamless.linux.waiting import wait_until
from seamless.protocol.guest import Confirm, Graft, HandOver, ProbePeers
from seamless.protocol.state import Delta
from tests.agent.guest import NEW_MAPPING, in_agent

POLL = 7


def signal_masks(gateway):
    return {int(procfs.fields(f"/proc/{tid}/status")["SigBlk"], 16) for tid in procfs.threads(gateway.pid)}


@pytest.mark.parametrize(
    ("features", "mend"),
    [(("threads",), lambda _: graft.recover()), (("filtered",), graft.rescue)],
    ids=["at the restart", "at the abandonment, under a seccomp filter"],
)
def test_a_graft_killed_at_any_step_runs_no_code_and_is_repeated(start_gateway, tell, features, mend):
    gateway = start_gateway(*features)
    site = Site.of(gateway.pid)
    for step in itertools.count(1):
        tell(HandOver(token := gateway.checkpoint()))
        group, request = groups.find(token), Graft(token, gateway.delta(step))
        os.kill(gateway.pid, signal.SIGUSR1)
        killed = in_agent(partial(tell, request), step)
        assert group.reached("grafted") or not gateway.output(0.006), f"it ran after step {step}"
        mend(group)
        assert (gateway.value(), signal_masks(gateway), Site.of(gateway.pid)) == (step, {0}, site)
        assert gateway.output(10)
        assert gateway.parent_saw_nothing()
        with ProcessMemory(gateway.pid) as memory:
            assert memory.read(NEW_MAPPING, 1)[0] == step
        tell(request)  # The daemon got no answer.
        group.forget()
        if not killed:
            break
    assert step > 40
    assert int(procfs.fields(f"/proc/{gateway.pid}/status")["SigIgn"], 16) >> signal.SIGUSR2 - 1 & 1


def test_a_graft_without_calls_does_not_thaw_early_or_touch_code(start_gateway, tell, monkeypatch):
    gateway = start_gateway("threads")
    tell(HandOver(token := gateway.checkpoint()))
    monkeypatch.delattr(graft, "replay")
    tell(Graft(token, gateway.delta(7, calls=False)))
    assert gateway.value() == 7


def test_calls_are_replayed_where_code_cannot_be_written_through_proc(start_gateway, tell, monkeypatch):
    gateway = start_gateway()
    site, write = Site.of(gateway.pid), ProcessMemory.write

    def write_without_force(memory, address, data):
        if 0 <= address - site.address < len(site.code):
            raise OSError(errno.EIO, "not writable")
        write(memory, address, data)

    monkeypatch.setattr(ProcessMemory, "write", write_without_force)
    tell(HandOver(token := gateway.checkpoint()))
    tell(Graft(token, gateway.delta(7)))
    assert (gateway.value(), Site.of(gateway.pid)) == (7, site)


def test_a_delta_that_cannot_be_kept_is_grafted_all_the_same(start_gateway, tell):
    gateway = start_gateway()
    tell(HandOver(token := gateway.checkpoint()))
    (groups.find(token).folder / "draft").symlink_to("/dev/full")
    tell(Graft(token, gateway.delta(7)))
    assert gateway.value() == 7


def test_half_of_a_graft_that_nobody_can_repeat_never_runs(start_gateway, tell):
    gateway = start_gateway()
    tell(HandOver(token := gateway.checkpoint()))
    (groups.find(token).folder / "draft").symlink_to("/dev/full")
    assert in_agent(partial(tell, Graft(token, gateway.delta(7))), killed_at_step=12)
    graft.finish()
    assert (gateway.output(1), gateway.parent_saw_nothing()) == (b"", False)


@pytest.mark.parametrize("features", [("threads",), ("filtered",)])
def test_a_checkpoint_killed_at_any_step_harms_nothing(start_gateway, tell, features):
    gateway = start_gateway(*features)
    site = Site.of(gateway.pid)
    for step in itertools.count(1):
        killed = in_agent(partial(gateway.checkpoint, "token"), step)
        graft.recover()
        tell(Graft("token", Delta()))
        with sockets.borrow(gateway.pid, 0) as link:
            assert not sockets.is_in_repair(link), f"after step {step}"
        assert (gateway.value(), signal_masks(gateway), Site.of(gateway.pid)) == (0, {0}, site)
        assert gateway.parent_saw_nothing()
        groups.find("token").forget()
        if not killed:
            break
    assert step > 40


def test_a_wait_goes_on_with_what_was_left_of_its_timeout_when_a_freeze_is_called_off(start_gateway, tell):
    gateway = start_gateway("waiting")
    waiter = procfs.threads(gateway.pid)[1]
    assert wait_until(lambda: readiness.current_call(waiter)[:1] == [POLL], 10)
    tell(Graft(gateway.checkpoint(), Delta()))
    assert wait_until(lambda: readiness.current_call(waiter)[:1] == [ptrace.RESTART_SYSCALL], 10)


@pytest.mark.timeout(20)
def test_a_gateway_that_is_killed_in_its_checkpoint_does_not_hang_the_agent(start_gateway, monkeypatch):
    gateway, wait = start_gateway("threads"), ptrace.wait

    def kill_and_wait(tid):
        if groups.find("token").reached("delta"):
            os.kill(gateway.pid, signal.SIGKILL)
        return wait(tid)

    monkeypatch.setattr(ptrace, "wait", kill_and_wait)
    with pytest.raises(OSError, match=r"No such process|cannot write|ended"):
        gateway.checkpoint("token")
    assert (groups.frozen_groups(), procfs.start_time(gateway.pid)) == ([], 0)


def test_a_socket_that_another_process_has_got_hold_of_turns_the_park_round(start_gateway, tell, monkeypatch):
    gateway = start_gateway()
    tell(HandOver(gateway.checkpoint()))
    monkeypatch.setattr(procfs, "pids", lambda: [gateway.pid, os.getpid()])
    monkeypatch.setattr(requests, "probe_peers", lambda _: ())
    monkeypatch.setattr(requests, "hurry", lambda _: None)
    with sockets.borrow(gateway.pid, 0):
        tell(ProbePeers())
    assert tell(Confirm()).activity == f"a socket that was passed to process {os.getpid()}"
