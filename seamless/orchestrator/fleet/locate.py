"""Which host a VM's name means."""

from collections.abc import Sequence

from seamless.protocol.api import FleetVm
from seamless.protocol.errors import Refused


def choose_host(found: Sequence[FleetVm], defined_here: bool) -> str | None:
    """Among the other hosts' VMs of one name that the caller may see. None means this host.

    A stopped definition, such as a migration by hand leaves behind, gives way to a VM that runs or is parked.
    """
    candidates = [vm for vm in found if vm.state != "stopped"] or ([] if defined_here else found)
    if len(candidates) > 1:
        hosts = ", ".join(sorted(vm.host for vm in candidates)[:10])
        raise Refused(
            f"{len(candidates)} hosts have a VM named {candidates[0].name!r} ({hosts}); "
            "run the command on the one that you mean, or name it with `seamless --host ssh://HOST`"
        )
    return candidates[0].host if candidates else None
