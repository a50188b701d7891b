"""A guest that was reverted to a snapshot holds another park's originals than the daemon thinks, or none."""

import socket
import threading
from functools import partial

import pytest

from seamless.guest_agent import graft, groups, server
from seamless.linux.waiting import wait_until
from seamless.protocol import framing
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.guest import BeforePark, Graft, HandOver, Hello, Read
from seamless.protocol.state import Delta
from tests.agent.guest import in_agent


@pytest.fixture
def gateway(start_gateway):
    return start_gateway()


@pytest.fixture
def token(gateway, tell):
    """Of a park that got as far as the hand-over."""
    tell(HandOver(token := gateway.checkpoint()))
    return token


def test_a_delta_for_another_token_is_refused_and_thaws_nothing(gateway, token, tell):
    with pytest.raises(Refused, match="reverted"):
        tell(Graft("another", gateway.delta(7)))
    assert [group.token for group in groups.frozen_groups()] == [token]
    graft.finish()
    assert gateway.was_aborted()


def test_an_empty_delta_for_a_checkpoint_that_never_arrived_is_no_error(token, tell):
    tell(Graft("another", Delta()))
    assert [group.token for group in groups.frozen_groups()] == [token]


def test_a_repeated_graft_is_accepted_and_not_applied_again(gateway, token, tell):
    first, again = gateway.delta(7), gateway.delta(8)
    tell(Graft(token, first))
    tell(Graft(token, again))
    graft.finish()
    tell(Graft(token, again))
    assert gateway.value() == 7


def test_a_delta_is_refused_once_the_connections_were_aborted(gateway, token, tell):
    delta = gateway.delta(7)
    graft.rescue(groups.find(token))
    for late in (delta, Delta()):
        with pytest.raises(Refused):
            tell(Graft(token, late))
    graft.finish()
    with pytest.raises(Refused):
        tell(Graft(token, delta))


def test_a_guest_reverted_to_before_the_hand_over_aborts_instead(gateway, tell):
    token = gateway.checkpoint()
    with pytest.raises(Refused, match="before its copies took over"):
        tell(Graft(token, gateway.delta(7)))
    assert gateway.was_aborted()


def test_a_new_park_first_aborts_and_thaws_an_old_ones_originals(gateway, token, tell):
    tell(BeforePark())
    assert gateway.was_aborted()
    assert not groups.every_group()


def test_a_stale_original_is_never_checkpointed_with_its_connection(gateway, token):
    with pytest.raises(SeamlessError, match="closing"):
        gateway.checkpoint()
    assert gateway.was_aborted()
    assert not groups.frozen_groups()


def test_an_abort_that_is_cut_short_is_finished_before_the_thaw(gateway, token):
    assert in_agent(partial(graft.rescue, groups.find(token)), killed_at_step=1)
    assert not gateway.output(0.01)
    graft.recover()
    assert gateway.was_aborted()


@pytest.mark.parametrize(("request_", "thaws"), [(Hello(), True), (Read("/dev/null", 0, 0), False)])
def test_only_a_parks_own_requests_put_the_abandonment_off(gateway, token, monkeypatch, request_, thaws):
    monkeypatch.setattr(server, "ABANDONED_SECONDS", 0.3)
    daemon, channel = socket.socketpair()
    agent = threading.Thread(target=server._Server(keep_clock=True).converse, args=(channel.fileno(),))
    agent.start()

    def thawed():
        daemon.sendall(framing.encode(1, request_))
        daemon.recv(4096)
        return not groups.frozen_groups()

    with channel, daemon:
        outcome = wait_until(thawed, 10 if thaws else 0.5)
        daemon.shutdown(socket.SHUT_WR)
        agent.join()
    assert outcome is thaws
    assert not thaws or gateway.was_aborted()


def test_a_daemon_that_has_only_stalled_is_waited_for_until_it_hangs_up(gateway, token, monkeypatch):
    monkeypatch.setattr(server, "ABANDONED_SECONDS", 0.1)
    monkeypatch.setattr(server, "_TICK_SECONDS", 0.02)
    (daemon, channel), agent = socket.socketpair(), server._Server(keep_clock=True)
    conversation = threading.Thread(target=agent.converse, args=(channel.fileno(),))
    with channel, daemon:
        daemon.sendall(framing.encode(1, Read("/dev/null", 0, 0)))
        conversation.start()
        was_thawed = wait_until(lambda: not groups.frozen_groups(), 0.5)
        daemon.shutdown(socket.SHUT_WR)
        conversation.join()
    assert not was_thawed
    agent.tick()
    assert gateway.was_aborted()
