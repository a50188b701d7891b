"""Apache with PHP among three services that take turns, and the six servers of the thesis."""

import contextlib
import time
from collections import defaultdict
from typing import Any

from benchmarks.contenders import Guest, http
from benchmarks.report import Report, Sample, Target, median_ms, say
from seamless.lab import layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import KEEPALIVES, Login
from tests import servers
from tests.vm.real_vm import RealVm

APACHE, MANAGED_SAVE = "in turn: Apache with PHP", "virsh managedsave"
_THESIS = ("Dropbear", "vsftpd", "OpenSSH", "Lighttpd with PHP", "Apache 2 with PHP", "Tomcat")
_WAKES = 5


def measure(rounds: int) -> Report:
    """The rounds are shared among the three services."""
    bring_up(1, 1024, servers.PACKAGES, "ovs", say)
    guest, vm = Guest(layout.VMS[0]), RealVm(layout.VMS[0])
    servers.stop_all(vm)
    samples = _in_turn(guest, vm, -(-rounds // 3))
    modes: dict[str, object] = {}
    for name in _THESIS:
        say(name)
        with vm.opened:
            vm.policy(copy_max="512M", hold_deadline="60s")
            servers.start_in_vm(vm, name)
            samples[name] = _on_an_open_connection(guest, servers.SERVERS[name].client(vm))
            modes[f"{name} at its last park"] = vm.gateway(servers.SERVERS[name].process).mode
    target = Target("Apache at most M/8, ms", median_ms(samples[APACHE]), median_ms(samples[MANAGED_SAVE]) / 8)
    return Report(samples, [target], modes)


def _in_turn(guest: Guest, vm: Any, turns: int) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = defaultdict(list)
    with vm.opened, contextlib.closing(Login(guest.station.name, *KEEPALIVES)) as login:
        servers.start_in_vm(vm, "Apache 2 with PHP")
        vm.run("sed -i 's/80 default/81 default/' /etc/nginx/sites-enabled/default; systemctl start nginx")
        vm.opened.callback(vm.run, "systemctl stop nginx")
        requests = {
            APACHE: http(guest.station, 80, "/sum.php"),
            "in turn: nginx": http(guest.station, 81, "/index.nginx-debian.html"),
            "in turn: keystroke": login.keystroke_seconds,
        }
        for request in requests.values():
            request()
        for number in range(turns):
            say(f"Turn {number + 1} of {turns}")
            for name, request in requests.items():
                samples[name].append(guest.seamless(request))
        samples[MANAGED_SAVE] = [guest.managed_save(requests[APACHE]) for _ in range(5)]
    return samples


def _on_an_open_connection(guest: Guest, client: Any) -> list[Sample]:
    def whole_request() -> float:
        started = time.monotonic()
        client.use()
        return time.monotonic() - started

    whole_request()
    return [guest.seamless(whole_request) for _ in range(_WAKES)]
