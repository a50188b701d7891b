"""For how long a park keeps an SSH connection mute, under today's code and under the last release's, in turns."""

import contextlib
import itertools
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import paramiko

from benchmarks.contenders import Guest
from benchmarks.release import RELEASE, TODAY, TURNS, under
from benchmarks.report import Report, Sample, Target, median_ms, say
from seamless.client import Progress
from seamless.lab import guests, layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import client_socket
from seamless.protocol.errors import SeamlessError

_THROTTLED = "today, with a fifth of a core"
_PAUSE_SECONDS = 0.05  # between an answer and the next question. Much more traffic would count as use.
_MOST_THROTTLED_MS = 2000


def measure(rounds: int) -> Report:
    bring_up(1, 1024, (), "ovs", say)
    guest = Guest(layout.VMS[0])
    samples: dict[str, list[Sample]] = defaultdict(list)
    with contextlib.closing(log_in(guest)) as login:
        for turn in TURNS:
            with under(turn, guest):
                samples[turn] += [silence(guest, login, _PAUSE_SECONDS) for _ in range(-(-rounds // 2))]
        with under(TODAY, guest), guests.throttled(guest.station.name, 0.2):
            samples[_THROTTLED] = [silence(guest, login, 5 * _PAUSE_SECONDS) for _ in range(rounds)]
    longest_ms = max(sample.seconds for sample in samples[_THROTTLED]) * 1000
    targets = [
        Target("median against the release, ratio", median_ms(samples[TODAY]) / median_ms(samples[RELEASE]), 1 / 5),
        Target("the longest with a fifth of a core, ms", longest_ms, _MOST_THROTTLED_MS),
    ]
    return Report(samples, targets)


def log_in(guest: Guest) -> paramiko.SSHClient:
    link, client = client_socket(guest.station.ipv4), paramiko.SSHClient()
    link.connect((guest.station.ipv4, 22))
    client.set_missing_host_key_policy(paramiko.AutoAddPolicy())
    client.connect(guest.station.ipv4, username="root", key_filename=str(layout.SSH_KEY), sock=link)
    client.invoke_shell()
    time.sleep(3)  # for the prompt
    return client


def silence(guest: Guest, login: paramiko.SSHClient, pause_seconds: float) -> Sample:
    """The longest time between two answers to SSH's keep-alives during the step `copy` of a park."""
    steps: list[Progress] = []
    transport, started, answers = login.get_transport(), time.monotonic(), []
    with ThreadPoolExecutor(1) as pool:
        parking = pool.submit(guest.api.park, guest.station.name, progress=steps.append)
        while transport and not parking.done():
            time.sleep(pause_seconds)
            if steps and steps[-1].step in ("copy", "guard"):
                transport.global_request("keepalive@openssh.com")
                answers.append(time.monotonic())
        modes = [each for each in parking.result().gateways if each.name == "sshd-session"]
    park_seconds = time.monotonic() - started
    if [each.mode for each in modes] != ["copy"] or not (transport and transport.is_active()):
        raise SeamlessError(f"the login has no copy, or has ended: {modes}")
    guest.settle()
    return Sample(max(after - before for before, after in itertools.pairwise(answers)), park_seconds=park_seconds)
