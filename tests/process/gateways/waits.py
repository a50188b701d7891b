"""Answers each line once /tmp/go exists.

With `banner` it speaks first, and with `poll` it first asks the client host.
"""

import os
import socket
import sys
import time

listener = socket.create_server(("", 7000))
if "poll" in sys.argv:
    queue = socket.create_connection(("198.18.0.2", 7001))
    queue.sendall(b"next\n")
    queue.recv(100)
while True:
    with listener.accept()[0] as link:
        if "banner" in sys.argv:
            link.sendall(b"220 ready\n")
        while link.recv(100):
            while not os.path.exists("/tmp/go"):
                time.sleep(0.1)
            link.sendall(b"done\n")
