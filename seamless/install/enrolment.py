"""`seamless agent install` and `uninstall`, step by step. Both can be repeated."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from seamless import ssh
from seamless.hypervisor.direct import Definition, definition
from seamless.install.agent_bundle import build_agent, install_script, uninstall_script
from seamless.install.guest_setup import PROBE_SCRIPT
from seamless.install.guest_shell import ScriptFailed, default_target, run_as_root, run_through_qemu_agent
from seamless.protocol.errors import Refused, SeamlessError


@dataclass(frozen=True)
class Enrolment:
    vm: str
    changed: bool
    restart_needed: bool
    criu: bool  # whether the guest has it, which makes no difference to the agent
    warnings: tuple[str, ...]


def install(uri: str, vm: str, target: str | None, say: Callable[[str], None]) -> Enrolment:
    with definition(uri, vm) as domain:
        if not domain.is_active:
            domain.add_channel()
            raise SeamlessError(
                f"{vm} is ready for the agent, but is shut off; run `virsh start {vm}`, and repeat this"
            )
        with _guest(domain, target, say) as (run, facts):
            if "has-python" not in facts:
                raise Refused(f"{vm} has no /usr/bin/python3 of version 3.9 or later; install its python3 package")
            if "has-systemd" not in facts:
                raise Refused(f"{vm} was not booted with systemd, which the agent's service needs")
            warnings = []
            changed, obstacle = domain.add_channel()
            if obstacle and not domain.is_persistent:
                raise Refused(
                    f"{vm} is transient and cannot take the agent's channel: {obstacle}; `virsh define` it first"
                )
            if obstacle:
                warnings.append(
                    f"{vm} needs a restart to get the agent's channel ({obstacle}); a reboot from inside is not "
                    f"enough: run `virsh shutdown {vm}`, then `virsh start {vm}`"
                )
            say("Installing the agent")
            try:
                changed |= "unchanged" not in run(install_script(), build_agent()).splitlines()
            except ScriptFailed as error:
                raise SeamlessError(
                    f"the agent was not installed in {vm}: {error}; see `journalctl -u seamless-agent` there"
                ) from None
    return Enrolment(vm, changed, obstacle is not None, "has-criu" in facts, tuple(warnings))


def uninstall(uri: str, vm: str, target: str | None, say: Callable[[str], None]) -> tuple[str, ...]:
    """Returns warnings."""
    with definition(uri, vm) as domain:
        if not domain.is_active:
            raise Refused(f"{vm} is not running; run `virsh start {vm}`, and repeat this")
        with _guest(domain, target, say) as (run, _facts):
            say("Removing the agent")
            try:
                run(uninstall_script())
            except ScriptFailed as error:
                raise SeamlessError(f"the agent was not removed from {vm}: {error}; run this again") from None
        _, obstacle = domain.remove_channel()
    return (f"{vm} keeps the agent's unused channel until it is next shut down ({obstacle})",) if obstacle else ()


@contextlib.contextmanager
def _guest(
    domain: Definition, target: str | None, say: Callable[[str], None]
) -> Iterator[tuple[Callable[..., str], set[str]]]:
    """What runs a script as root in this very VM, and the words that the probe printed there."""
    vm = domain.name
    if domain.is_paused:
        raise Refused(f"{vm} is paused; if it is parked, start the daemon, and otherwise run `virsh resume {vm}`")
    if not target and (facts := _probe_through_qemu_agent(domain)):
        say("Connecting through qemu-guest-agent")
        yield functools.partial(run_through_qemu_agent, domain), facts
        return
    target = target or default_target(domain)
    say(f"Logging in to {target}")
    with contextlib.closing(ssh.connect(target)) as session:
        try:
            facts = set(run_as_root(session, PROBE_SCRIPT).lower().split())
        except ScriptFailed as error:
            raise Refused(
                f"cannot run commands as root on {target}: {error}; use --ssh with root, or with a user whose sudo "
                "asks for no password"
            ) from None
        if facts.isdisjoint(domain.identities()):
            raise Refused(f"{target} is not {vm}: its UUID and MAC address differ; give the VM's address with --ssh")
        yield functools.partial(run_as_root, session), facts


def _probe_through_qemu_agent(domain: Definition) -> set[str]:
    """Empty if there is none, or if it may not run commands, as on RHEL, or is confined so that it sees no systemd."""
    with contextlib.suppress(ScriptFailed):
        facts = set(run_through_qemu_agent(domain, PROBE_SCRIPT, timeout_seconds=60).lower().split())
        return facts if "has-systemd" in facts else set()
    return set()
