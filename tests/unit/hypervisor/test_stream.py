"""Streams as QEMU writes them. tests/disk_vm has the real ones."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamless.hypervisor.saved_image import PRIVATE_FILE, SHARED_FILE, Header, backing_of
from seamless.hypervisor.stream import FlatRam, Splitter
from seamless.protocol.errors import SeamlessError

PAGE, PAGES = 4096, 8
DEVICES = b"\4the state of the devices"


def named(name):
    return bytes([len(name)]) + name


def word(value):
    return struct.pack(">Q", value)


def pages(block, contents):
    """A content of 0 is sent as a page of zeros is."""
    return b"".join(
        word(number * PAGE | (8 if fill else 2) | (0x20 if index else 0))
        + (b"" if index else named(block))
        + (bytes([fill]) * PAGE if fill else b"\0")
        for index, (number, fill) in enumerate(contents)
    )


def stream(main=(), ignores_shared=False):
    capability = b"\5" + named(b"configuration/capabilities") + b"\0\0\0\1\0\0\0\1" + named(b"x-ignore-shared")
    sizes = word((PAGES + 1) * PAGE | 4) + b"".join(
        named(name) + word(count * PAGE) + word(0xABC) * ignores_shared
        for name, count in ((b"pc.ram", PAGES), (b"pc.bios", 1))
    )
    end = word(0x10) + b"\x7e\0\0\0\2"
    return b"".join(
        (
            b"QEVM\0\0\0\3\7\0\0\0\2pc" + capability * ignores_shared,
            b"\1\0\0\0\2" + named(b"ram") + b"\0\0\0\0\0\0\0\4" + sizes + end,
            b"\2\0\0\0\2" + pages(b"pc.ram", main) + pages(b"pc.bios", [(0, 7)]) + end,
            b"\3\0\0\0\2" + end + DEVICES,
        )
    )


def split(data, folder):
    with (folder / "ram").open("w+b") as ram:
        return Splitter(data, 0, FlatRam(ram.fileno(), PAGES * PAGE)).rest(), ram.read()


@given(st.lists(st.tuples(st.integers(0, PAGES - 1), st.integers(0, 2)), max_size=20))
def test_the_last_content_of_each_page_is_in_the_file_and_all_else_in_the_rest(tmp_path_factory, main):
    wanted = b"".join(bytes([dict(main).get(number, 0)]) * PAGE for number in range(PAGES))
    assert split(stream(main), tmp_path_factory.getbasetemp()) == (stream(), wanted)


def test_a_stream_without_its_shared_ram_becomes_a_plain_one():
    assert Splitter(stream(ignores_shared=True), 0).rest() == stream()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (stream([(0, 1)])[:300], "cut short"),
        (stream([(PAGES, 1)]), "beyond the guest's RAM"),
        (stream([(1, 1)]).replace(word(PAGE | 8), word(PAGE | 0x40)), "unknown kind 0x40"),
        (stream().replace(b"pc.ram", b"node-0"), "not one block"),
        (stream().replace(b"\3ram", b"\3mar"), "beside the RAM"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_understood_is_refused(tmp_path, data, cause):
    with pytest.raises(SeamlessError, match=cause):
        split(data, tmp_path)


def test_a_header_keeps_its_size_and_its_cookie_and_half_a_one_is_refused(tmp_path):
    header = Header("<domain><name>é</name></domain>", b"<cookie/>", 300, 1, 0)
    (file := tmp_path / "image").write_bytes(header.packed() + b"stream")
    header.with_backing(SHARED_FILE).with_backing(PRIVATE_FILE).write(file)
    read = Header.read(file)
    assert (backing_of(read.xml), read.cookie, file.read_bytes()[read.size_bytes :]) == (
        PRIVATE_FILE,
        b"<cookie/>",
        b"stream",
    )
    file.write_bytes(header.packed().replace(b"Save", b"Part"))
    with pytest.raises(SeamlessError, match="incomplete"):
        Header.read(file)


@pytest.mark.parametrize("part", ["<cpu><numa/></cpu>", "<memoryBacking><source type='memfd'/></memoryBacking>"])
def test_memory_that_the_operator_has_shaped_is_left_alone(part):
    assert backing_of(f"<domain>{part}</domain>") is None
