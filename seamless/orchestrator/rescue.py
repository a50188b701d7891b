"""`seamless wake --all --rescue`: end every park from the journal and from what is there, with no daemon running."""

from collections.abc import Callable
from pathlib import Path

from seamless.config.file import load_config
from seamless.hypervisor.domain import Libvirt
from seamless.linux.waiting import wait_until
from seamless.orchestrator.daemon import Daemon
from seamless.protocol.errors import SeamlessError
from seamless.service.logs import configure_logging
from seamless.service.start import claim_folders

_TIDY_SECONDS = 120


def rescue(config_path: Path | None, report: Callable[[str], None]) -> None:
    settings = load_config(config_path).daemon
    configure_logging("warning", "text")
    claim_folders("daemon", settings.state_dir, settings.run_dir)
    daemon = Daemon(config_path, Libvirt(settings.libvirt_uri))
    daemon.leftovers.take_over()
    parked = set(daemon.cycle_states())
    outcomes = daemon.wake_or_save(lambda step: report(f"{step.vm}: {step.message}"))
    wait_until(lambda: not daemon.parkings(), _TIDY_SECONDS)
    daemon.leftovers.sweep()
    problems = {each.name: each.problem for each in outcomes if each.problem}
    problems |= {name: f"it is still {state}" for name, state in daemon.cycle_states().items() if name not in problems}
    for name in sorted({*parked, *(each.name for each in outcomes)} - set(problems)):
        state = daemon.hypervisor.machine(name).state() if name in daemon.names() else "gone"
        report(f"{name} is {state}" + (f"; `virsh start {name}` resumes it." if state == "saved" else "."))
    if problems:
        raise SeamlessError("; ".join(f"{name} is not rescued: {problem}" for name, problem in problems.items()))
    if not parked:
        report("No VM is parked.")
