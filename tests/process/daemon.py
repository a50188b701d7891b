"""The real daemon, with namespaces where libvirt's VMs would be. Pausing one freezes its cgroup."""

import json
import sys
from pathlib import Path

from seamless.hypervisor.machine import Hardware
from seamless.lab import layout
from seamless.linux.waiting import wait_until
from seamless.orchestrator.serve import serve
from seamless.protocol import codec
from seamless.protocol.errors import UnknownVm

GUESTS = layout.RUN / "stand-ins"


class Namespace:
    def __init__(self, name):
        self._name = name

    def _facts(self):
        try:
            return json.loads((GUESTS / self._name / "facts.json").read_text())
        except OSError:
            raise UnknownVm.named(self._name) from None

    def _freeze(self, frozen):
        cgroup = Path(self._facts()["freezer"])
        (cgroup / "cgroup.freeze").write_text(str(int(frozen)))
        assert wait_until(lambda: f"frozen {int(frozen)}" in (cgroup / "cgroup.events").read_text(), 10, 0.001)

    def state(self):
        return "paused" if Path(self._facts()["freezer"], "cgroup.freeze").read_text().strip() == "1" else "running"

    def hardware(self):
        return codec.from_plain(Hardware, self._facts()["hardware"])

    def memory_bytes(self):
        return self.hardware().memory_bytes

    def busy_with(self):
        return ""

    def pause(self):
        self._freeze(True)

    def resume(self):
        self._freeze(False)

    def mark(self, parked):
        """A namespace has no metadata."""

    def is_marked(self):
        return False


class Namespaces:
    def names(self):
        return sorted(path.parent.name for path in GUESTS.glob("*/facts.json"))

    def running(self):
        return [name for name in self.names() if Namespace(name).state() == "running"]

    def paused(self):
        return sorted(set(self.names()) - set(self.running()))

    def machine(self, name):
        return Namespace(name)

    def watch(self, on_change):
        """Nothing but the daemon pauses a namespace."""


if __name__ == "__main__":
    serve(Path(sys.argv[1]), lambda _uri: Namespaces())
