"""A deadline that guards against a hang waits for whoever is at work, but not for ever."""

import socket
import sys
import threading
import time

import pytest

from seamless.linux.programs import ProgramFailed, run
from seamless.protocol import framing, guest
from seamless.protocol.caller import Caller, NoAnswer
from seamless.protocol.patience import Patience

WORK = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass\nprint(len(open(0).read()))"


def test_a_program_at_work_outlasts_its_timeout_and_gets_all_its_input():
    working = ("sh", "-c", '"$@"; true', "sh", sys.executable, "-ISc", WORK.format(1.5))
    assert run(*working, timeout=1, stdin=b"x" * 1_000_000) == "1000000\n"


@pytest.mark.parametrize(("seconds", "options"), [(2, {"patient": False}), (60, {})])
def test_a_strict_timeout_and_an_endless_loop_end_it(seconds, options):
    with pytest.raises(ProgramFailed, match="did not finish"):
        run(sys.executable, "-ISc", WORK.format(seconds), timeout=0.3, **options)


def test_a_program_that_only_waits_is_given_up():
    with pytest.raises(ProgramFailed, match="did not finish"):
        run("sleep", "2.5", timeout=0.3)


@pytest.mark.parametrize("works", [True, False])
def test_a_slow_answer_is_awaited_only_from_a_peer_at_work(tmp_path, works):
    def answer_late():
        with listener.accept()[0] as link:
            (request,) = framing.Reader(1 << 20).feed(link.recv(1 << 20))
            if not ended.wait(2):
                link.sendall(framing.encode(request.serial, guest.Done()))

    ended, caller = threading.Event(), Caller(str(tmp_path / "peer"), "the peer", 1 << 20)
    with socket.create_server(caller.path, family=socket.AF_UNIX) as listener:
        threading.Thread(target=answer_late, daemon=True).start()
        try:
            answer = caller.call(guest.Hello(), guest.Done, 0.7, lambda: works)
        except NoAnswer:
            answer = None
        ended.set()
        caller.close()
    assert answer == (guest.Done() if works else None)


def test_a_call_that_cannot_wait_in_pieces_gives_its_result_or_its_error():
    assert Patience(0.5, lambda: True).call(lambda: time.sleep(1) or "done") == "done"
    with pytest.raises(TimeoutError):
        Patience(0.1).call(lambda: time.sleep(2))
    with pytest.raises(ZeroDivisionError):
        Patience(30).call(lambda: 1 / 0)
