"""Numbered traffic that checks itself."""

import collections
import contextlib
import random
import socket
import threading
import time

from tests.driving import eventually

MOST_MESSAGES = 1_000_000


class NumberedTraffic:
    """TCP lines and UDP datagrams to gateways/store.py, in bursts at random moments."""

    def __init__(self, vm, seed, mean_gap_seconds, ports=(7000,)):
        self._random = random.Random(seed)
        self._mean_gap_seconds = mean_gap_seconds
        self._streams = [vm.connect(port) for port in ports]
        self._datagrams = vm.connect(ports[0], kind=socket.SOCK_DGRAM)
        self._sent = collections.Counter()
        self._received = {link: bytearray() for link in self._streams}
        self._answers = []
        self._errors = []
        self._sending = threading.Lock()
        self._stop = threading.Event()
        self._sender = threading.Thread(target=self._send, daemon=True)
        for link in (*self._streams, self._datagrams):
            link.settimeout(None)
            threading.Thread(target=self._receive, args=(link,), daemon=True).start()
            vm.opened.callback(_hang_up, link)
        vm.opened.callback(self._stop.set)
        self._sender.start()

    def _send(self):
        while self._sent.total() < MOST_MESSAGES and not self._stop.wait(self._gap()):
            try:
                with self._sending:
                    self._burst()
            except OSError as error:
                self._errors.append(error)
                return

    def _burst(self):
        for _ in range(self._random.randint(1, 6)):
            link = self._random.choice([*self._streams, self._datagrams])
            number = self._sent[link]
            link.sendall(b"echo %d" % number if link is self._datagrams else b"n %d\n" % number)
            self._sent[link] += 1
            time.sleep(self._random.choice((0, 0, 0.001, 0.01)))

    def _gap(self):
        return self._random.expovariate(1 / self._mean_gap_seconds)

    def _receive(self, link):
        try:
            while data := link.recv(1 << 16):
                self._answers.append(data) if link is self._datagrams else self._received[link].extend(data)
        except OSError as error:
            self._errors.append(error)

    def _check_streams(self):
        for link, received in self._received.items():
            expected = b"".join(b"%d\n" % number for number in range(self._sent[link]))
            eventually(lambda: self._errors or len(received) >= len(expected), 150, lambda: received[-50:])  # noqa: B023
            assert (self._errors, bytes(received)) == ([], expected)

    @contextlib.contextmanager
    def silent(self):
        """With all that was sent over TCP answered, and checked."""
        with self._sending:
            self._check_streams()
            yield

    def datagrams(self):
        """How many were sent, and how many answered."""
        return self._sent[self._datagrams], len(self._answers)

    def check(self, datagrams_may_be_lost=False):
        """Stop, and see that everything was answered exactly once. Returns how many messages there were."""
        self._stop.set()
        self._sender.join()
        self._check_streams()
        sent = {b"echo %d" % number for number in range(self._sent[self._datagrams])}
        if not datagrams_may_be_lost:
            eventually(lambda: set(self._answers) == sent, 10, lambda: sent - set(self._answers))
        assert len(self._answers) == len(set(self._answers) & sent)
        return self._sent.total()


def _hang_up(link):
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
