"""All checks of the host, in the order in which they are shown."""

import os
from pathlib import Path

from seamless.config.file import Config
from seamless.doctor import denials, kernel, services
from seamless.protocol.api import Finding


def check_host(config: Config, root: Path = Path("/")) -> list[Finding]:
    """Needs root: another user would be told of problems that the daemon does not have."""
    settings = config.daemon
    hypervisor, guests_bytes = services.check_libvirt(settings.libvirt_uri)
    return [
        kernel.check_processor(os.uname().machine),
        kernel.check_release(os.uname().release),
        *kernel.check_features(root),
        kernel.check_swap(root, guests_bytes, needed=config.defaults.strategy == "swap"),
        kernel.check_memory_cgroup(root),
        kernel.check_page_merging(root),
        kernel.check_run_dir(root, settings.run_dir, services.daemon_pid(root, settings.socket)),
        hypervisor,
        *services.check_docker(settings.docker_host, settings.sink_image),
        services.check_forwarding(root),
        services.check_open_vswitch(settings.ovs_run_dir),
        denials.check_denials(root),
    ]
