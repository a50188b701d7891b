"""What libvirt is asked."""

import contextlib

import libvirt
import pytest

from seamless.hypervisor.domain import Domain
from seamless.protocol.errors import SeamlessError
from tests.unit.fake_fleet import eventually
from tests.unit.fake_service import PATIENCE_SECONDS


class Libvirt:
    """A connection and its one domain."""

    def __init__(self, hangs=False):
        self.hangs, self.calls = hangs, []

    def connection(self, _doing):
        return contextlib.nullcontext(self)

    def lookupByUUIDString(self, _uuid):
        return self

    def abortJob(self):
        self.hangs = False

    def migrateToURI3(self, *arguments):
        self.calls.append(arguments)
        if self.hangs:
            eventually(lambda: not self.hangs)
            raise SeamlessError("canceled by client")


@pytest.mark.parametrize(("address", "parameters"), [(None, {}), ("[::1]", {"migrate_uri": "tcp://[::1]"})])
def test_libvirt_is_asked_for_a_safe_and_lasting_move(address, parameters):
    Domain(hypervisor := Libvirt(), "uuid", "web").migrate("test://b", address, PATIENCE_SECONDS)
    ((uri, given, flags),) = hypervisor.calls
    names = ("LIVE", "PEER2PEER", "PERSIST_DEST", "UNDEFINE_SOURCE", "UNSAFE", "TUNNELLED")
    assert [bool(flags & getattr(libvirt, f"VIR_MIGRATE_{name}")) for name in names] == [1, 1, 1, 1, 0, not address]
    assert (uri, given) == ("test://b", parameters)


def test_a_migration_that_does_not_end_is_called_off():
    with pytest.raises(SeamlessError, match=r"did not end in 0\.01 s"):
        Domain(Libvirt(hangs=True), "uuid", "web").migrate("test://b", None, 0.01)
