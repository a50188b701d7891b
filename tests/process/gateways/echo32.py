"""Writes a 32-bit program that accepts one connection on port 7000 and echoes it."""

import os
import struct
import sys

BASE, HEADERS = 0x8048000, 84
EAX, ECX, EDX, EBX, ESI = 0, 1, 2, 3, 6


def call(number, **registers):
    values = {EAX: number, **{globals()[name.upper()]: value for name, value in registers.items()}}
    return b"".join(struct.pack("<BI", 0xB8 + register, value) for register, value in values.items()) + b"\xcd\x80"


RESULT_TO_EBX, RESULT_TO_EDX = b"\x89\xc3", b"\x89\xc2"
address, buffer = BASE + HEADERS, BASE + 0x800
data = struct.pack("<H", 2) + struct.pack("!H", 7000) + bytes(12)
setup = call(359, ebx=2, ecx=1, edx=0) + RESULT_TO_EBX  # socket
setup += call(361, ecx=address, edx=16) + call(363, ecx=1)  # bind, listen
setup += call(364, ecx=0, edx=0, esi=0) + RESULT_TO_EBX  # accept4
echo = call(3, ecx=buffer, edx=256) + RESULT_TO_EDX + call(4)  # read, write
code = data + setup + echo + struct.pack("Bb", 0xEB, -len(echo) - 2)

header = b"\x7fELF\x01\x01\x01" + bytes(9)
header += struct.pack("<HHIIIIIHHHHHH", 2, 3, 1, address + len(data), 52, 0, 0, 52, 32, 1, 0, 0, 0)
header += struct.pack("<8I", 1, 0, BASE, BASE, HEADERS + len(code), 0x1000, 7, 0x1000)
with open(sys.argv[1], "wb") as program:
    program.write(header + code)
os.chmod(sys.argv[1], 0o755)
