"""An in-memory server with one line for each command, on a choice of event loops.

usage: store.py LOOP [FEATURE...] [port=PORT]. Each feature sets up one kind of state before the server starts.
"""

import ctypes
import fcntl
import hashlib
import mmap
import os
import selectors
import signal
import socket
import struct
import sys
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
libc.shmat.restype = ctypes.c_void_p
PORT = next((int(word[5:]) for word in sys.argv if word.startswith("port=")), 7000)
loop, *features = (word for word in sys.argv[1:] if not word.startswith("port="))
values, kept, numbers = {}, {}, {}
clock = {"last": 0, "steps back": 0}


def feature_shared():
    descriptor = os.open("/dev/shm/counter", os.O_CREAT | os.O_RDWR)
    os.ftruncate(descriptor, 4096)
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    kept["posix"] = mmap.mmap(descriptor, 4096)
    kept["sysv"] = (ctypes.c_ubyte * 4096).from_address(libc.shmat(libc.shmget(0x5EA, 4096, 0o1600), None, 0))


def feature_descriptors():
    """Netlink with unread data, inotify, a journal's datagram socket, a half-closed bus connection, a log."""
    kept["netlink"] = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    kept["netlink"].send(struct.pack("IHHII16x", 32, 18, 0x301, 1, 0))
    libc.inotify_add_watch(libc.inotify_init(), b"/etc", 0x100)
    kept["journal"] = socket.socketpair(type=socket.SOCK_DGRAM)
    kept["bus"] = socket.socketpair()
    kept["bus"][0].shutdown(socket.SHUT_RD)
    kept["log"] = os.open("/tmp/log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)


def feature_library():
    ctypes.CDLL("/tmp/libold.so")


def feature_pinned():
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def feature_io_uring():
    assert libc.syscall(425, 4, ctypes.create_string_buffer(120)) >= 0


def feature_futexes():
    for _ in range(40):
        threading.Thread(target=lambda: [threading.Event().wait(3) for _ in iter(int, 1)], daemon=True).start()


def feature_chore():
    def chore():
        kept["chores"].wait()
        while True:
            time.sleep(1)
            os.stat("/etc")

    kept["chores"] = threading.Event()
    threading.Thread(target=chore, daemon=True).start()


def feature_watchdog():
    def feed():
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            while manager.sendto(b"WATCHDOG=1", os.environ["NOTIFY_SOCKET"]):
                time.sleep(1)

    threading.Thread(target=feed, daemon=True).start()


def feature_seccomp():
    """A filter that kills the process for mmap with MAP_FIXED, which only a replay uses."""
    steps = [
        (0x20, 0, 0, 0),
        (0x15, 0, 3, 9),
        (0x20, 0, 0, 40),
        (0x45, 0, 1, 0x10),
        (6, 0, 0, 1 << 31),
        (6, 0, 0, 0x7FFF0000),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc.prctl(38, 1, 0, 0, 0)
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(program))) == 0


def through_32_bit_entry():
    return ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(kept["code"])))()


def feature_code():
    kept["code"] = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    kept["code"].write(b"\xb8\x14\0\0\0\xcd\x80\xc3")  # getpid through int 0x80


def feature_restless():
    """Its mappings are never the same for long. They only grow, which a copy that was frozen in that may finish."""

    def remap():
        for number in range(20_000):
            kept[number] = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
            time.sleep(0.01)

    threading.Thread(target=remap, daemon=True).start()


def feature_secret():
    kept["secret"] = mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE)


def secret(_link, text):
    """It is inaccessible except in here, as a key is in libsodium's care."""
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(kept["secret"])))
    libc.mprotect(address, 1 << 20, mmap.PROT_READ | mmap.PROT_WRITE)
    if text:
        kept["secret"][len(text) * 4096] = len(text)
        libc.mprotect(address, 1 << 20, 0)
    return text or sum(kept["secret"][::4096])


def spoil_core(*_):
    """Overwrite the CPU's number in glibc's rseq area, where only the kernel would put it right."""
    libc.pthread_self.restype = ctypes.c_long
    ctypes.c_int.from_address(libc.pthread_self() + ctypes.c_long.in_dll(libc, "__rseq_offset").value + 4).value = 999
    return "spoilt"


def handler(_link, text):
    libc.sigaction(int(text), None, action := ctypes.create_string_buffer(256))
    return action.raw[:8].hex()


def bump(kind):
    kept[kind][0] += 1
    return kept[kind][0]


def number(link, text):
    """Numbered lines must come once each, and in order."""
    expected = numbers[link] = numbers.get(link, -1) + 1
    return text if int(text) == expected else f"wanted {expected}, got {text}"


def grow(_link, megabytes):
    values["grown"] = [bytes([len(values) % 256]) * 5000 for _ in range(int(megabytes) * 100)]
    values["block"] = os.urandom(int(megabytes) << 19)
    return digest()


def digest(*_):
    return hashlib.md5(b"".join(values["grown"]) + values["block"]).hexdigest()


def later(link, seconds):
    kept["timers"].append((time.monotonic() + float(seconds), link))
    return "set"


def work(_link, seconds):
    end = time.time() + float(seconds)
    while time.time() < end:
        pass
    return "done"


def alarm(link, seconds):
    signal.signal(signal.SIGALRM, lambda *_: link.send(b"alarm\n"))
    signal.alarm(int(seconds))
    return "set"


def no_delay(link, text):
    if text:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, int(text))
    return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def probe(link, seconds):
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, int(seconds))
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return "on"


def mute(link, _text):
    """Stop listening to every other connection, or start again."""
    for other in [each for each in connections if each is not link]:
        selector.unregister(other) if other in selector.get_map() else selector.register(other, selectors.EVENT_READ)
    return "done"


COMMANDS = {
    "ping": lambda *_: "pong",
    "set": lambda _, text: values.update([text.split()]) or "stored",
    "get": lambda _, key: values.get(key),
    "pid": lambda *_: f"{os.getpid()} {os.getuid()}",
    "clock": lambda _, number: time.clock_gettime(int(number or time.CLOCK_MONOTONIC)),
    "steps-back": lambda *_: clock["steps back"],
    "bad-clock": lambda *_: libc.syscall(228, time.CLOCK_MONOTONIC, ctypes.c_long(-1)),
    "chores": lambda *_: kept["chores"].set() or "begun",
    "sleep": lambda _, seconds: time.sleep(float(seconds)) or "slept",
    "core": lambda *_: libc.sched_getcpu(),
    "cpu": lambda *_: sum(os.times()[:2]),
    "open": lambda *_: os.path.exists("/gateways/store.py"),
    "log": lambda _, text: os.write(kept["log"], text.encode() + b"\n"),
    "netlink": lambda *_: len(kept["netlink"].recv(65536)) > 0,
    "bump": lambda _, kind: bump(kind),
    "send-shared": lambda link, _: link.send(memoryview(kept["posix"])[:1]),
    "int80": lambda *_: through_32_bit_entry(),
    "n": number,
    "grow": grow,
    "digest": digest,
    "later": later,
    "work": work,
    "alarm": alarm,
    "alarm-left": lambda *_: round(signal.getitimer(signal.ITIMER_REAL)[0], -2),
    "handler": handler,
    "secret": secret,
    "spoil-core": spoil_core,
    "no-delay": no_delay,
    "mute": mute,
    "probe": probe,
}


def serve(link):
    """False when the connection has ended."""
    try:
        data = link.recv(4096)
    except ConnectionError:
        return False
    *lines, connections[link] = (connections[link] + data).split(b"\n")
    for line in lines:
        name, _, text = line.decode().partition(" ")
        now = time.monotonic()
        clock["steps back"] += now < clock["last"]
        clock["last"] = now
        link.sendall(f"{COMMANDS[name](link, text)}\n".encode())
    return bool(data)


def serve_to_the_end(link):
    while serve(link):
        pass
    link.close()


def accept():
    link = listener.accept()[0]
    connections[link] = b""
    if loop == "threads":
        threading.Thread(target=serve_to_the_end, args=(link,)).start()
    elif loop != "fork":
        selector.register(link, selectors.EVENT_READ)
    elif os.fork() == 0:  # The parent keeps the socket open too.
        serve_to_the_end(link)
        os._exit(0)


for feature in set(features) - {"mptcp", "udp", "dial", "filtered", "one-interface"}:
    globals()[f"feature_{feature}"]()
selector = {"select": selectors.SelectSelector, "poll": selectors.PollSelector}.get(loop, selectors.EpollSelector)()
connections, kept["timers"] = {}, []
if "dial" in features:
    tunnel = socket.create_connection(("198.18.0.2", PORT))
    connections[tunnel] = b""
    selector.register(tunnel, selectors.EVENT_READ)
datagrams = None
if "udp" in features:
    datagrams = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    if "one-interface" in features:
        datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    if "filtered" in features:
        drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
        datagrams.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(drop_all)))
    datagrams.bind(("::", PORT))
    selector.register(datagrams, selectors.EVENT_READ)
listener = socket.socket(socket.AF_INET6, socket.SOCK_STREAM, 262 if "mptcp" in features else 0)
listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
listener.bind(("::", PORT))
listener.listen(128)
selector.register(listener, selectors.EVENT_READ)
while True:
    due = min((at for at, _ in kept["timers"]), default=None)
    for key, _ in selector.select(None if due is None else due - time.monotonic()):
        if key.fileobj is listener:
            accept()
        elif key.fileobj is datagrams:
            request, sender = datagrams.recvfrom(2048)
            name, _, text = request.decode().partition(" ")
            datagrams.sendto(request if name == "echo" else str(COMMANDS[name](None, text)).encode(), sender)
        elif not serve(key.fileobj):
            selector.unregister(key.fileobj)
            del connections[key.fileobj]
            key.fileobj.close()
    for timer in [each for each in kept["timers"] if each[0] <= time.monotonic()]:
        kept["timers"].remove(timer)
        timer[1].sendall(b"timer\n")
