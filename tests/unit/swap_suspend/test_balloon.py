"""When a balloon is used."""

from types import SimpleNamespace

import pytest

from seamless.hypervisor.domain_xml import read_hardware
from seamless.protocol.guest import Memory
from seamless.swap_suspend import balloon

GIB = 1 << 30


@pytest.mark.parametrize(
    ("options", "is_used"), [("", False), ("autodeflate='off'", False), ("autodeflate='on'", True)]
)
def test_only_a_balloon_that_gives_way_is_inflated(monkeypatch, options, is_used):
    monkeypatch.setattr(balloon, "_backed_bytes", lambda _: GIB)
    xml = f"<domain><memory>1048576</memory><devices><memballoon model='virtio' {options}/></devices></domain>"
    assert bool(balloon.worthwhile_bytes(read_hardware(xml, 1), Memory(GIB, GIB // 2))) == is_used


def test_it_stops_as_soon_as_the_guest_takes_pages_back():
    sizes = [900, 700, 750, 500]
    machine = SimpleNamespace(set_balloon=lambda _: None, balloon_bytes=lambda: sizes.pop(0))
    assert (balloon.move(machine, 500), sizes) == (False, [500])
