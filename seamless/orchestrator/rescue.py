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
    registry = daemon.registry
    daemon.recovery.take_over()
    parked = {cycle.vm.name for cycle in registry.cycles()}
    outcomes = daemon.operations.wake_or_save(lambda step: report(f"{step.vm}: {step.message}"))
    wait_until(lambda: all(cycle.course.is_stuck for cycle in registry.cycles()), _TIDY_SECONDS)
    daemon.recovery.sweep()
    problems = {cycle.vm.name: f"it is still {cycle.course.state}" for cycle in registry.cycles()}
    problems |= {each.name: each.problem for each in outcomes if each.problem}
    registry.note_change()
    states = {entry.vm.name: entry.listed_state for entry in registry.all()}
    for name in sorted({*parked, *(each.name for each in outcomes)} - set(problems)):
        state = states.get(name, "gone")
        report(f"{name} is {state}" + (f"; `virsh start {name}` resumes it." if state == "saved" else "."))
    if problems:
        raise SeamlessError("; ".join(f"{name} is not rescued: {problem}" for name, problem in problems.items()))
    if not parked:
        report("No VM is parked.")
