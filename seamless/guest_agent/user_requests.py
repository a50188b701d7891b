"""What the guest's users ask of the running agent, over a unix socket. The host never sees these messages."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from seamless.guest_agent.timed_inhibitors import TimedInhibitor
from seamless.protocol import codec
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.text import printable

SOCKET = "run/seamless-agent/users.sock"

_WHY_MAX_CHARACTERS = 100
_ANSWER_SECONDS = 20
_ANSWER_MAX_BYTES = 1 << 18


@dataclass(frozen=True)
class Inhibit:
    seconds: float
    why: str


@dataclass(frozen=True)
class End:
    why: Optional[str]  # None for any
    of_everyone: bool


@dataclass(frozen=True)
class Request:
    """An empty one only shows that the agent answers."""

    inhibit: Optional[Inhibit] = None
    end: Optional[End] = None


@dataclass(frozen=True)
class Answer:
    changed: tuple[TimedInhibitor, ...] = ()
    refusal: str = ""


def reason(text: str) -> str:
    """As one short line that is safe to show."""
    return printable(" ".join(text.split()))[:_WHY_MAX_CHARACTERS].rstrip()


def ask(request: Request, root: Path = Path("/")) -> tuple[TimedInhibitor, ...]:
    """The inhibitors that the request began or ended."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(_ANSWER_SECONDS)
        try:
            link.connect(str(root / SOCKET))
            link.send(codec.pack(request))
            if not (packed := link.recv(_ANSWER_MAX_BYTES)):
                raise ConnectionResetError("it hung up")
        except (FileNotFoundError, ConnectionRefusedError):
            raise Refused("the agent is not running; start it with `sudo systemctl start seamless-agent`") from None
        except OSError as error:
            cause = error.strerror or error
            raise SeamlessError(f"the agent does not answer ({cause}); see `journalctl -u seamless-agent`") from None
    answer = codec.unpack(Answer, packed)
    if answer.refusal:
        raise Refused(answer.refusal)
    return answer.changed
