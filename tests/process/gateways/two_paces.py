"""One thread ticks every 10 ms. The other needs a CPU for a good while before each heartbeat."""

import hashlib
import socket
import threading
import time


def beat(link):
    link.sendall(b"ready\n")
    while True:
        time.sleep(60)
        hashlib.pbkdf2_hmac("sha256", b"key", b"salt", 200_000)
        time.sleep(60)
        link.sendall(b"beat\n")


threading.Thread(target=beat, args=socket.create_server(("", 7000)).accept()[:1]).start()
while True:
    time.sleep(0.01)
