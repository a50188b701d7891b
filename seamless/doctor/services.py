"""The services that the daemon relies on: libvirt, Docker and Open vSwitch."""

import socket
import struct
from pathlib import Path

import docker

from seamless.hypervisor import direct
from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.api import Finding
from seamless.protocol.errors import SeamlessError

_TIMEOUT_SECONDS = 10
_UCRED = struct.Struct("iII")  # pid, uid, gid
_WITHOUT = "so parked VMs must run for a moment to answer each keep-alive, such as SSH's"


def daemon_pid(root: Path, api_socket: Path) -> int | None:
    """None if no daemon listens."""
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(_TIMEOUT_SECONDS)
        try:
            link.connect(str(root / api_socket.absolute().relative_to("/")))
        except OSError:
            return None
        return int(_UCRED.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))[0])


def check_libvirt(uri: str) -> tuple[Finding, int]:
    """Also the memory of the running VMs, in bytes."""
    try:
        version, sizes = direct.survey(uri)
    except SeamlessError as error:
        fix = "run `systemctl start libvirtd` (or virtqemud), or correct libvirt_uri under [daemon]"
        return Finding("libvirt", "problem", f"{uri} does not answer: {error.__cause__}", fix), 0
    return Finding("libvirt", "ok", f"{version} at {uri}; running VMs: {len(sizes)}"), sum(sizes)


def check_docker(host: str, image: str) -> list[Finding]:
    try:
        with docker.APIClient(host, version="auto", timeout=_TIMEOUT_SECONDS) as api:
            running = Finding("Docker", "ok", f"{api.version()['Version']} at {host}")
            try:
                api.inspect_image(image)
            except docker.errors.NotFound:
                missing = f"Docker has no {image}, {_WITHOUT}"
                return [running, Finding("sink image", "warning", missing, "run `seamless sink-image`")]
    except (docker.errors.DockerException, OSError) as error:
        fix = "run `seamless setup --docker`, or correct docker_host under [daemon]"
        return [Finding("Docker", "warning", f"{host} does not answer ({_first_cause(error)}), {_WITHOUT}", fix)]
    return [running, Finding("sink image", "ok", image)]


def _first_cause(error: BaseException) -> str:
    """The Docker SDK wraps a socket's error three times."""
    while error.__context__ is not None:
        error = error.__context__
    return getattr(error, "strerror", None) or str(error)


def check_forwarding(root: Path) -> Finding:
    switch = root / "proc/sys/net/bridge/bridge-nf-call-iptables"
    if not switch.exists() or switch.read_text().strip() == "0":
        return Finding("bridged traffic", "ok", "it does not pass through iptables")
    try:
        rules = run("iptables", "--wait", "5", "--list-rules", "FORWARD").splitlines()
    except ProgramFailed as error:
        detail = f"br_netfilter is on, and the FORWARD policy is unknown: {error}"
        return Finding("bridged traffic", "warning", detail, "check that the firewall forwards the guests' traffic")
    if "-P FORWARD DROP" not in rules:
        return Finding("bridged traffic", "ok", "the FORWARD policy accepts it")
    return Finding(
        "bridged traffic",
        "warning",
        "the FORWARD policy is DROP, as Docker sets it, and br_netfilter applies it to guests on Linux bridges",
        'if Docker serves only SEaMLESS, put {"iptables": false, "bridge": "none"} in /etc/docker/daemon.json and '
        "reboot; otherwise run `iptables -I DOCKER-USER -i BRIDGE -o BRIDGE -j ACCEPT` for each bridge with guests",
    )


def check_open_vswitch(run_dir: Path) -> Finding:
    database = run_dir / "db.sock"
    if not database.exists():
        return Finding("Open vSwitch", "ok", "not running; VMs on Linux bridges do without it")
    fix = "run `systemctl restart openvswitch-switch`, or correct ovs_run_dir under [daemon]"
    try:
        bridges = run(
            "ovs-vsctl", f"--db=unix:{database}", f"--timeout={_TIMEOUT_SECONDS}", "--real", "list-br"
        ).split()
    except ProgramFailed as error:
        return Finding("Open vSwitch", "problem", str(error), fix)
    unserved = [bridge for bridge in bridges if not (run_dir / f"{bridge}.mgmt").exists()]
    if unserved:
        return Finding("Open vSwitch", "problem", f"ovs-vswitchd does not serve {', '.join(unserved)}", fix)
    return Finding("Open vSwitch", "ok", f"bridges: {', '.join(bridges) or 'none'}")
