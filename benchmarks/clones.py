"""Many guests from one. Booting each would take minutes under emulation, so each is restored from the same save."""

import dataclasses
import shutil
import time

import libvirt

from benchmarks.contenders import http
from benchmarks.report import say
from seamless.hypervisor.saved_image import Header
from seamless.lab import guests, images, layout
from seamless.lab.bring_up import add_swap
from seamless.lab.clients import client_socket
from seamless.lab.layout import Station
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError
from seamless.sink.image import SUITE

_PORT = 7100
# It waits in the saved guest, and ends once a clone has its address. An SSH login to each clone would take seconds.
_RENAMER = f"""
import os, socket, time
with socket.create_server(("", {_PORT})) as server, server.accept()[0] as link, link.makefile() as text:
    mac = text.read()
time.sleep(0.2)
os.system("ip link set eth0 down; ip link set eth0 address %s up; networkctl reconfigure eth0" % mac)
"""
_START_RENAMER = (
    "cat > /run/renamer.py; systemd-run -q python3 /run/renamer.py; "
    f"until ss -Hltn | grep -q :{_PORT}; do sleep 0.5; done"
)
_LOGOUT_SECONDS = 3


def enlarge_swap(swap_mib: int) -> None:
    """The lab's own file has room only for the guests that it started."""
    run("swapoff", layout.SWAP_FILE, timeout=600)
    add_swap(swap_mib)


def renamed(header: Header, old: Station, new: Station) -> Header:
    """libvirt restores a VM only under the name, UUID and MAC address that its save has."""
    xml = header.xml
    for form in ("<name>{0.name}<", "-8000-{0.number:012x}<", "{0.mac}"):
        xml = xml.replace(form.format(old), form.format(new), 1)
    return dataclasses.replace(header, xml=xml)


class Template:
    """Saves a running guest of the lab's, which then stays off."""

    def __init__(self, station: Station, memory_mib: int) -> None:
        self._station, self._memory_mib = station, memory_mib
        self._image = images.guest_image((), SUITE, say)
        self._connection = libvirt.open(layout.LIBVIRT_URI)
        self._memory = layout.STATE / f"{station.name}.memory"
        guests.ssh(station.name, _START_RENAMER, _RENAMER.encode())
        http(station)()
        time.sleep(_LOGOUT_SECONDS)
        self._connection.lookupByName(station.name).save(str(self._memory))
        self._header = Header.read(self._memory)

    def clone(self, station: Station) -> libvirt.virDomain:
        """One at a time, because each comes up with the template's address. Returns when it serves at its own."""
        started = time.monotonic()
        renamed(self._header, self._station, station).write(self._memory)
        shutil.copy(layout.STATE / f"{self._station.name}.qcow2", layout.STATE / f"{station.name}.qcow2")
        domain = self._connection.defineXML(guests.domain_xml(station, self._image, self._memory_mib, "ovs"))
        self._connection.restoreFlags(str(self._memory), domain.XMLDesc(), libvirt.VIR_DOMAIN_SAVE_RUNNING)
        # The client then asks for the address again, and the answer shows the switch which port has it now.
        run("ip", "-n", layout.CLIENT_NETNS, "neighbour", "flush", "to", self._station.ipv4)
        try:
            with client_socket(self._station.ipv4) as link:
                link.connect((self._station.ipv4, _PORT))
                link.sendall(station.mac.encode())
        except OSError as error:
            raise SeamlessError(f"{station.name} could not be told its address: {error}") from error
        if not wait_until(lambda: _serves(station), 120, 0.2):
            raise SeamlessError(f"{station.name} did not take its address")
        say(f"Cloned {station.name} in {time.monotonic() - started:.1f} s")
        return domain


def _serves(station: Station) -> bool:
    try:
        return http(station)() > 0
    except OSError:
        return False
