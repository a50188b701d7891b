"""The agent is killed at each step of a graft or a checkpoint."""

import errno
import itertools
import os
import signal
import socket
from functools import partial

import pytest

from seamless.guest_agent import dump, graft, groups
from seamless.guest_agent.injection import Site
from seamless.linux import procfs, sockets
from seamless.linux.libc import Call
from seamless.linux.memory import ProcessMemory
from seamless.protocol.guest import Graft, HandOver
from seamless.protocol.state import Delta, ReplayedCall
from tests.agent.guest import NEW_MAPPING, in_agent

TCP_REPAIR = 19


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


def test_a_checkpoint_killed_at_any_step_leaves_a_working_connection(start_gateway, tell):
    gateway = start_gateway()
    for step in itertools.count(1):
        killed = in_agent(partial(gateway.checkpoint, "token"), step)
        graft.recover()
        tell(Graft("token", Delta()))
        with sockets.borrow(gateway.pid, 0) as link:
            assert not link.getsockopt(socket.IPPROTO_TCP, TCP_REPAIR), f"after step {step}"
        assert gateway.value() == 0
        groups.find("token").forget()
        if not killed:
            break
    assert step > 8


def test_a_call_at_the_checkpoint_killed_at_any_step_harms_nothing(start_gateway, tell):
    gateway = start_gateway()
    site = Site.of(gateway.pid)
    for step in itertools.count(1):
        group = groups.find(gateway.checkpoint())
        killed = in_agent(partial(graft.make_call, group, group.originals[0], ReplayedCall(Call.SETSID, ())), step)
        graft.recover()
        tell(Graft(group.token, Delta()))
        assert (gateway.value(), signal_masks(gateway), Site.of(gateway.pid)) == (0, {0}, site)
        assert gateway.parent_saw_nothing()
        group.forget()
        if not killed:
            break
    assert step > 20
    assert os.getsid(gateway.pid) == gateway.pid


def test_criu_outlives_the_signals_that_follow_the_agents_death(start_gateway, tmp_path, monkeypatch):
    criu = tmp_path / "criu"
    criu.write_text(f"#!/bin/sh\nkill -TERM $$; kill -ABRT $$; kill -PIPE $$; : > {tmp_path}/finished\n")
    criu.chmod(0o700)
    monkeypatch.setitem(dump._ENVIRONMENT, "PATH", str(tmp_path))
    group = groups.find(start_gateway().checkpoint())
    dump.dump(group.originals[0], (), tmp_path / "images", 10)
    assert (tmp_path / "finished").exists()
