"""Answer a monitor's TCP or HTTP probe for a parked VM, keeping no state.

As with a SYN cookie, the initial sequence number is a keyed hash of the flow. A segment's acknowledgement then shows
both that it belongs to a connection opened here and how far that has come. The monitor's own retransmissions repair
any loss.
"""

import hmac
import http.client
import secrets

from seamless.network.frames import ACK, FIN, PSH, RST, SYN, Kind, Packet, tcp_reply
from seamless.network.knocks import HTTP_REQUEST

_KEY = secrets.token_bytes(32)
_WINDOW = 65535
_WITHOUT_BODY = (204, 205, 304)


def answer_probe(packet: Packet, http_status: int | None, http_body: str) -> bytes | None:
    """The frame to send back. None for a segment that needs no answer, or that belongs to a real connection."""
    if packet.kind is not Kind.TCP or packet.tagged or packet.multicast or packet.flags & RST:
        return None
    initial = int.from_bytes(hmac.digest(_KEY, repr(packet.inbound_flow()).encode(), "sha256")[:4])
    if packet.opens:
        return tcp_reply(packet, SYN | ACK, initial, packet.seq + 1, _WINDOW)
    closes = bool(packet.flags & FIN)
    if packet.flags & (SYN | ACK) != ACK or not (packet.length or closes):
        return None

    def reply(flags: int, payload: bytes = b"") -> bytes:
        return tcp_reply(packet, flags, packet.ack, packet.seq + packet.length + closes, _WINDOW, payload=payload)

    head, body = (b"", b"") if http_status is None else _response(http_status, http_body)
    response_lengths = (0, len(head), len(head + body))
    acknowledged = (packet.ack - initial - 1) % 2**32
    if head and acknowledged == 0 and packet.length:
        # The rest of a long request waits for its retransmission: an ACK would hide the loss of the response.
        if not HTTP_REQUEST.match(packet.payload):
            return None
        return reply(ACK | PSH | FIN, head if packet.payload.startswith(b"HEAD ") else head + body)
    if acknowledged - 1 in response_lengths:  # our FIN has arrived
        return reply(ACK)
    if acknowledged in response_lengths:
        return reply(ACK | FIN if closes else ACK)
    return None


def _response(status: int, text: str) -> tuple[bytes, bytes]:
    body = b"" if status in _WITHOUT_BODY else text.encode()
    lines = [f"HTTP/1.1 {status} {http.client.responses.get(status, '')}", "Connection: close"]
    if status not in _WITHOUT_BODY:
        lines += ["Content-Type: text/plain; charset=utf-8", f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, "Cache-Control: no-store", "", ""]).encode(), body
