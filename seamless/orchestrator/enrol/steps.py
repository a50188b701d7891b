"""`seamless agent install` and `uninstall`, step by step. Both can be repeated."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

import libvirt
import paramiko

from seamless import ssh
from seamless.orchestrator.agent_bundle import build_agent, install_script, uninstall_script
from seamless.orchestrator.enrol.channel import add_channel, remove_channel
from seamless.orchestrator.enrol.guest_setup import CRIU_SCRIPT, PROBE_SCRIPT
from seamless.orchestrator.enrol.guest_shell import ScriptFailed, default_target, run_as_root
from seamless.protocol.errors import Refused, SeamlessError

_PACKAGE_SECONDS = 900


@dataclass(frozen=True)
class Enrolment:
    vm: str
    changed: bool
    restart_needed: bool
    criu: bool
    warnings: tuple[str, ...]


def install(uri: str, vm: str, target: str | None, say: Callable[[str], None]) -> Enrolment:
    with _domain(uri, vm) as domain:
        if not domain.isActive():
            add_channel(domain)
            raise SeamlessError(f"{vm} has the channel now, but is shut off; run `virsh start {vm}`, then this again")
        with _guest(domain, target, say) as (session, facts):
            if "has-python" not in facts:
                raise Refused(f"{vm} has no /usr/bin/python3 of version 3.9 or later; install its python3 package")
            if "has-systemd" not in facts:
                raise Refused(f"{vm} was not booted with systemd, which the agent's service needs")
            warnings = []
            changed, obstacle = add_channel(domain)
            if obstacle and not domain.isPersistent():
                raise Refused(f"{vm} is transient and cannot take the channel: {obstacle}; `virsh define` it first")
            if obstacle:
                warnings.append(
                    f"{vm} needs a restart to get the channel ({obstacle}); a reboot from inside is not enough: "
                    f"run `virsh shutdown {vm}`, then `virsh start {vm}`"
                )
            criu = "has-criu" in facts
            if not criu:
                say("Installing criu from the guest's packages")
                try:
                    run_as_root(session, CRIU_SCRIPT, timeout_seconds=_PACKAGE_SECONDS)
                    criu = changed = True
                except ScriptFailed as error:
                    warnings.append(
                        f"criu could not be installed ({error}); until it is, {vm} parks with guards only, "
                        "and keep-alives on open connections wake it"
                    )
            say("Installing the agent")
            try:
                changed |= "unchanged" not in run_as_root(session, install_script(), build_agent()).splitlines()
            except ScriptFailed as error:
                raise SeamlessError(
                    f"the agent was not installed in {vm}: {error}; see `journalctl -u seamless-agent` there"
                ) from None
    return Enrolment(vm, changed, obstacle is not None, criu, tuple(warnings))


def uninstall(uri: str, vm: str, target: str | None, say: Callable[[str], None]) -> tuple[str, ...]:
    """Returns warnings."""
    with _domain(uri, vm) as domain:
        if not domain.isActive():
            raise Refused(f"{vm} is not running; run `virsh start {vm}`, then this again")
        with _guest(domain, target, say) as (session, _facts):
            say("Removing the agent")
            try:
                run_as_root(session, uninstall_script())
            except ScriptFailed as error:
                raise SeamlessError(f"the agent was not removed from {vm}: {error}; run this again") from None
        _, obstacle = remove_channel(domain)
    return (f"{vm} keeps the unused channel until it is next shut down ({obstacle})",) if obstacle else ()


@contextlib.contextmanager
def _domain(uri: str, vm: str) -> Iterator[libvirt.virDomain]:
    libvirt.registerErrorHandler(lambda _context, _error: None, None)  # or libvirt also prints each error itself
    try:
        connection = libvirt.open(uri)
    except libvirt.libvirtError as error:
        raise Refused(f"cannot reach libvirt at {uri}: {error}; run this as root on the VM's host") from None
    with contextlib.closing(connection):
        try:
            yield connection.lookupByName(vm)
        except libvirt.libvirtError as error:
            if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
                raise Refused(f"libvirt at {uri} has no VM named {vm!r}; `virsh list --all` lists them") from None
            raise SeamlessError(f"libvirt did not change {vm}: {error}; check it with `virsh edit {vm}`") from None


@contextlib.contextmanager
def _guest(
    domain: libvirt.virDomain, target: str | None, say: Callable[[str], None]
) -> Iterator[tuple[paramiko.SSHClient, set[str]]]:
    """A session in this very VM, and the words that the probe printed there."""
    vm = domain.name()
    if domain.state()[0] == libvirt.VIR_DOMAIN_PAUSED:
        raise Refused(f"{vm} is paused; if it is parked, start the daemon, and otherwise run `virsh resume {vm}`")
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
        macs = ElementTree.fromstring(domain.XMLDesc(0)).iterfind("devices/interface/mac")
        if facts.isdisjoint([domain.UUIDString(), *(mac.get("address") for mac in macs)]):
            raise Refused(f"{target} is not {vm}: it has neither its UUID nor its MAC address; correct it with --ssh")
        yield session, facts
