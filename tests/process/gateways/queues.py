"""Leaves bytes unread and unsent, and a connection unaccepted, until it is told to go on. Then it reports on each."""

import hashlib
import random
import socket

listener = socket.create_server(("", 7000))
control, unsent, half_closed = (listener.accept()[0] for _ in range(3))
data, sent = random.Random(1).randbytes(8 << 20), 0
try:
    while True:
        sent += unsent.send(data[sent : sent + 65536], socket.MSG_DONTWAIT)
except BlockingIOError:
    control.sendall(f"{sent}\n".encode())
while control.recv(5) == b"ping\n":
    control.sendall(b"pong\n")
for link in (unsent, half_closed, listener.accept()[0]):
    digest = hashlib.md5(b"".join(iter(lambda link=link: link.recv(65536), b""))).hexdigest()
    control.sendall(f"{digest}\n".encode())
    link.close()
