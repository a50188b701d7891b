"""DHCPv6 messages for the tests, made without the code that reads them."""

import struct

from tests.unit.samples import ip, packed

SOLICIT, REQUEST, RENEW, REBIND, REPLY, RELEASE = 1, 3, 5, 6, 7, 8
DUID, LINK_LOCAL = bytes.fromhex("00020000ab11c0ffee0123456789"), "fe80::10"


def option(code, value=b""):
    return struct.pack("!HH", code, len(value)) + value


RAPID_COMMIT = option(14)


def options_of(message):
    found, rest = {}, message[4:]
    while rest:
        code, size = struct.unpack_from("!HH", rest)
        found[code], rest = rest[4 : 4 + size], rest[4 + size :]
    return found


def address_option(address, seconds=0):
    times = struct.pack("!II", seconds // 2, seconds)
    return option(3, b"\0\0\0\7" + bytes(8) + option(5, packed(address) + times))


def prefix_option(address, bits, seconds=0):
    times = struct.pack("!IIB", seconds // 2, seconds, bits)
    return option(25, b"\0\0\0\x09" + bytes(8) + option(26, times + packed(address)))


def message6(kind, serial, *options, duid=DUID):
    return bytes([kind]) + serial.to_bytes(3) + b"".join(options) + option(1, duid)


def frame6(kind, serial, *options, duid=DUID):
    """A reply goes to the VM, and all else comes from it."""
    message, out = message6(kind, serial, *options, duid=duid), kind != REPLY
    header = struct.pack("!HHH2x", *((546, 547) if out else (547, 546)), 8 + len(message))
    return ip(17, header + message, "ff02::1:2" if out else "fe80::99", LINK_LOCAL, out)
