"""One thread keeps the time, and through an eventfd wakes the one that sends, as Go's scheduler may."""

import os
import select
import socket
import threading
import time

link, _ = socket.create_server(("0.0.0.0", 7000)).accept()
nudges, poller, due = os.eventfd(0), select.epoll(), []
poller.register(nudges, select.EPOLLIN)


def keep_time():
    while True:
        time.sleep(20)
        due.append(b"beat\n")
        os.eventfd_write(nudges, 1)


threading.Thread(target=keep_time).start()
link.sendall(b"ready\n")
while True:
    if poller.poll():
        os.eventfd_read(nudges)
    while due:
        link.sendall(due.pop())
