"""The header of a file that libvirt saves a VM in. QEMU's migration stream follows it."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

from seamless.protocol.errors import SeamlessError

_FIXED = struct.Struct("=16sIIIII56x")  # the magic, the version, the text's room, "was running", the format, the cookie
_WHOLE, _VERSION = b"LibvirtQemudSave", 2  # libvirt writes this magic last.
_RAM_IN_FILE = "<memoryBacking><source type='file'/><access mode='{}'/></memoryBacking>"
PRIVATE_FILE, SHARED_FILE = _RAM_IN_FILE.format("private"), _RAM_IN_FILE.format("shared")


@dataclass(frozen=True)
class Header:
    xml: str
    cookie: bytes
    room_bytes: int
    was_running: int
    format: int  # 0 for the plain stream

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            magic, version, room_bytes, was_running, kind, _ = _FIXED.unpack(file.read(_FIXED.size).ljust(_FIXED.size))
            if (magic, version) != (_WHOLE, _VERSION):
                raise SeamlessError(f"{path} is incomplete, or in a format of libvirt's that is not known")
            xml, _, rest = file.read(room_bytes).partition(b"\0")
        return cls(xml.decode(), rest.partition(b"\0")[0], room_bytes, was_running, kind)

    @property
    def size_bytes(self) -> int:
        return _FIXED.size + self.room_bytes

    def packed(self) -> bytes:
        xml = self.xml.encode() + b"\0"
        if len(text := xml + self.cookie + b"\0") > self.room_bytes:
            raise SeamlessError("libvirt has left no room to change the saved VM's description")
        numbers = (self.room_bytes, self.was_running, self.format, len(xml) if self.cookie else 0)
        return _FIXED.pack(_WHOLE, _VERSION, *numbers) + text.ljust(self.room_bytes, b"\0")

    def write(self, path: Path) -> None:
        with path.open("r+b") as file:
            file.write(self.packed())

    def with_backing(self, backing: str) -> Self:
        return replace(self, xml=with_backing(self.xml, backing))

    def with_emulator(self, emulator: str) -> Self:
        domain = ElementTree.fromstring(self.xml)
        domain.findall("devices/emulator")[0].text = emulator
        return replace(self, xml=ElementTree.tostring(domain, encoding="unicode"))


def with_backing(xml: str, backing: str) -> str:
    domain = ElementTree.fromstring(xml)
    for element in domain.findall("memoryBacking"):
        domain.remove(element)
    domain.extend([ElementTree.fromstring(backing)] if backing else [])
    return ElementTree.tostring(domain, encoding="unicode")


def backing_of(xml: str) -> str | None:
    """Empty, `PRIVATE_FILE` or `SHARED_FILE`, which a VM can change between in a save. None for any other memory."""
    domain = ElementTree.fromstring(xml)
    if any(domain.find(path) is not None for path in ("cpu/numa", "maxMemory", "numatune", "launchSecurity")):
        return None
    parts = {each.tag: each.attrib for each in domain.iterfind("memoryBacking/*")}
    known = {
        "": {},
        PRIVATE_FILE: {"source": {"type": "file"}, "access": {"mode": "private"}},
        SHARED_FILE: {"source": {"type": "file"}, "access": {"mode": "shared"}},
    }
    return next((backing for backing, wanted in known.items() if parts == wanted), None)
