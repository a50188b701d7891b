"""What scripts/demo shows."""

import contextlib
import sys
import time

from seamless.client import Client
from seamless.lab import layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import KEEPALIVES, Login, client_bytes_received, http_get
from seamless.lab.guests import accelerator
from seamless.lab.take_down import take_down
from seamless.linux import procfs
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError

VM = layout.VMS[0]
_WHO = 'echo "PID $$ on $(tty), NOTE=$NOTE"'
_WATCH_SECONDS = 10


def _say(text: str) -> None:
    print(f"   {text}", flush=True)


def _heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise SeamlessError(failure)


def _memory(api: Client) -> str:
    available = procfs.meminfo_bytes("MemAvailable")
    return f"the VM costs {api.status(VM.name).resident_bytes >> 20} MiB; the host has {available >> 20} MiB available"


def _park(api: Client) -> None:
    _say(f"Before: {_memory(api)}")
    started = time.monotonic()
    status = api.park(VM.name, progress=lambda step: _say(f"  {step.message}"))
    _say(f"After {time.monotonic() - started:.1f} s: {_memory(api)}")
    for gateway in status.gateways:
        _say(f"  {gateway.name} {','.join(gateway.ports)}: {gateway.mode}, because {gateway.reason}")


def _woken_by(api: Client) -> str:
    wait_until(lambda: api.status(VM.name).state == "running", 30)
    last_wake = api.status(VM.name).last_wake
    return last_wake.cause if last_wake else "nothing"


def _show(api: Client, login: Login) -> None:
    shell = login.run(f"NOTE=kept; head -c 500M /dev/urandom > /run/data/file; {_WHO}")
    _say(f"The shell: {shell}")

    _heading("seamless park vm1")
    _park(api)

    _heading(f"Watching for {_WATCH_SECONDS} s, while ssh sends a keep-alive every 2 s and gives up after 3 misses")
    (before,) = client_bytes_received(22)
    time.sleep(_WATCH_SECONDS)
    answered = client_bytes_received(22)[0] - before
    state = run("virsh", "--connect", layout.LIBVIRT_URI, "domstate", VM.name).strip()
    _say(f"libvirt says that vm1 is {state}, and ssh has received {answered} bytes of answers")
    _require(state == "paused" and answered and not api.status(VM.name).wakes, "the keep-alives were not answered")

    _heading("A keystroke")
    _say(f"Its echo came after {login.keystroke_seconds() * 1000:.0f} ms. Woken by: {_woken_by(api)}")
    _say(f"The shell: {(again := login.run(_WHO))}")
    _require(again == shell, "the shell is not the same")

    _heading("seamless park vm1, again")
    _park(api)

    _heading("An HTTP request")
    exchange = http_get(VM.ipv4)
    _say(f"{exchange.reply.splitlines()[0]} after {exchange.seconds * 1000:.0f} ms. Woken by: {_woken_by(api)}")
    _require(login.run(_WHO) == shell, "the login did not survive")


def main() -> None:
    _heading(f"Starting the lab, with a 1 GiB Debian VM under {accelerator()}")
    try:
        take_down()
        bring_up(1, 1024, (), "ovs", _say)
        _heading("Logging in with ssh, and filling 500 MiB of the VM's memory")
        with contextlib.closing(Login(VM.name, *KEEPALIVES)) as login:
            login.run("mount --mkdir -t tmpfs -o size=600M tmpfs /run/data")
            _show(Client(socket=layout.SOCKET), login)
    except SeamlessError as error:
        sys.exit(f"The demo failed: {error}")
    finally:
        _heading("Taking the lab down")
        take_down()


if __name__ == "__main__":
    main()
