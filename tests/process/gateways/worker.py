"""Echoes. With `edge` it waits for one edge at a time; with `ticks` a thread that polls a queue sends the answers."""

import select
import socket
import sys
import threading
import time

link = socket.create_server(("", 7000)).accept()[0]
queue = []


def answer():
    while True:
        time.sleep(0.05)
        while queue:
            link.sendall(queue.pop(0))


if "ticks" in sys.argv:
    threading.Thread(target=answer).start()
    while True:
        queue.append(link.recv(100))
poll = select.epoll()
poll.register(link, once := select.EPOLLIN | select.EPOLLET | select.EPOLLONESHOT)
while poll.poll():
    link.sendall(link.recv(100))
    poll.modify(link, once)
