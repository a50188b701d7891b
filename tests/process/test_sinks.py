"""Sinks in their shared container, with no VM: what keeps them apart, their limits, and the container's life."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker
import pytest

from seamless.config.settings import MIB, DaemonSettings
from seamless.lab import layout
from seamless.linux import cgroups, libc, procfs
from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.errors import SeamlessError
from seamless.sink import shared_container
from seamless.sink.container import Containers, Sink
from seamless.sink.restore import launch_command
from tests.driving import eventually

IMAGE, OWNER, LIMIT = "sink-under-test:1", "test", 64 * MIB
LABEL = "org.seamless.daemon"


@pytest.fixture
def api(host):
    with docker.APIClient(layout.DOCKER_HOST, version="auto") as api:
        api.tag(DaemonSettings.sink_image, *IMAGE.split(":"))
        yield api
        for each in ours(api):
            with contextlib.suppress(docker.errors.APIError):
                api.remove_container(each, force=True)
        eventually(lambda: not ours(api))
        api.remove_image(IMAGE)


def ours(api):
    return [each for each in api.containers(all=True) if each["Labels"].get(LABEL, "").startswith(OWNER)]


def new_daemon():
    return Containers(layout.DOCKER_HOST, IMAGE, "", OWNER)


@pytest.fixture
def containers(api):
    return new_daemon()


@pytest.fixture
def inside(tmp_path):
    """Runs a script as CRIU is run."""
    return lambda sink, script: run(*launch_command(sink, tmp_path, 10**9, 10**9), "sh", "-c", script).strip()


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(shared_container, "UNUSED_SECONDS", 1)


def start_copy(inside, sink):
    inside(sink, "sleep 600 >/dev/null 2>&1 &")
    (copy,) = set(cgroups.members(cgroups.memory_cgroup(sink.pid))) - {sink.pid}
    return copy


def test_sinks_share_a_container_and_no_namespace(api, containers, inside):
    one, other = containers.start("one", LIMIT), containers.start("other", LIMIT)
    (container,) = ours(api)
    pids = (one.pid, other.pid, api.inspect_container(container)["State"]["Pid"], os.getpid())
    for kind in ("pid", "net", "ipc", "uts", "mnt"):
        assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in pids}) == len(pids), kind
    start_copy(inside, other)
    assert inside(one, "cat /proc/[0-9]*/comm").split() == ["sleep", "sh"]
    mounted = {line.split()[2] for line in procfs.text(f"/proc/{one.pid}/mounts").splitlines()}
    assert not mounted & {"proc", "cgroup", "cgroup2", "mqueue", "devpts"}
    assert inside(one, "setpriv --reuid=65534 find / /dev -xdev -type d -writable 2>&- | sort") == "/run\n/tmp"
    with libc.in_network(one.network), socket.create_server(("127.0.0.1", 7000)):
        socket.create_connection(("127.0.0.1", 7000), 5).close()
        with libc.in_network(other.network), pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", 7000), 5)


def test_the_first_process_has_no_privilege_and_reaps_the_copies(api, containers, inside):
    sink = containers.start("one", LIMIT)
    status = procfs.fields(f"/proc/{sink.pid}/status")
    assert set(f"{status['Uid']} {status['Gid']} {status['Groups']}".split()) == {"65534"}
    assert {int(value, 16) for name, value in status.items() if name.startswith("Cap")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert procfs.descriptors(sink.pid) == dict.fromkeys(range(3), "/dev/null")
    assert int(status["PPid"]) == api.inspect_container(ours(api)[0])["State"]["Pid"]
    os.kill(copy := start_copy(inside, sink), signal.SIGKILL)
    eventually(lambda: not procfs.start_time(copy))


def test_a_sink_has_its_own_limits_and_the_containers_other_cgroups(api, containers, inside):
    sink = containers.start("one", LIMIT)
    own = cgroups.cgroups_of(start_copy(inside, sink))
    assert own == cgroups.cgroups_of(sink.pid)
    assert all(ours(api)[0]["Id"] in str(cgroup) for cgroup in own.values())
    expected = {"memory.max": LIMIT, "memory.swap.max": LIMIT, "cpu.max": "100000 100000"}
    if "memory" in own:
        expected = {"memory.limit_in_bytes": LIMIT, "memory.memsw.limit_in_bytes": 2 * LIMIT, "cpu.cfs_quota_us": 10**5}
    for file, limit in {**expected, "pids.max": 4096}.items():
        cgroup = own.get(file.partition(".")[0]) or own[cgroups.UNIFIED]
        assert (cgroup.name, (cgroup / file).read_text().strip()) == ("one", str(limit))


def test_a_sink_that_outgrows_its_limit_or_dies_leaves_the_others_alone(containers, inside):
    one, other = containers.start("one", LIMIT), containers.start("other", LIMIT)
    copy = start_copy(inside, other)
    with pytest.raises(ProgramFailed, match="status 137"):
        inside(one, f"perl -e 'push @kept, 1 x $_ for ({MIB}) x {4 * LIMIT // MIB}'; exit $?")
    os.kill(one.pid, signal.SIGKILL)
    eventually(lambda: not one.is_alive())
    assert sorted(containers.names()) == ["one", "other"]
    containers.remove("one")
    assert (containers.names(), other.is_alive(), procfs.thread_state(copy)) == (["other"], True, "S")


def test_memory_is_counted_once(containers, inside):
    one, other = containers.start("one", LIMIT), containers.start("other", LIMIT)
    inside(one, f"perl -e '$kept = 1 x shift; fork or sleep' {16 * MIB} >/dev/null 2>&1")
    assert one.resident_bytes() > 16 * MIB > containers.shared_bytes() > other.resident_bytes() > 0


def test_sinks_start_and_go_at_the_same_time_in_one_container(api, containers):
    names = [f"sink{number}" for number in range(12)]
    with ThreadPoolExecutor(6) as pool:
        sinks = list(pool.map(lambda name: containers.start(name, LIMIT), names))
        assert (len(ours(api)), len({sink.pid for sink in sinks if sink.is_alive()})) == (1, 12)
        with pytest.raises(SeamlessError, match="named sink0 already"):
            containers.start("sink0", LIMIT)
        assert sinks[0].is_alive()
        list(pool.map(containers.remove, names * 2))
    assert containers.names() == []
    eventually(lambda: not any(sink.is_alive() for sink in sinks))


def test_the_next_daemon_takes_over_the_container_and_the_first_releases_sinks(api, containers):
    nested = containers.start("nested", LIMIT)
    for name, owner in (("plain", OWNER), ("never-started", f"{OWNER} (shared)")):
        api.create_container(IMAGE, ["sleep", "infinity"], name=name, labels={LABEL: owner}, network_disabled=True)
    api.start("plain")
    plain = api.inspect_container("plain")["State"]["Pid"]
    assert Sink("plain", plain, 0).resident_bytes() > shared_container.shim_bytes(plain) > 0
    assert sorted(new_daemon().names()) == ["nested", "plain"]
    new_daemon().start("later", LIMIT)
    for name in ("nested", "plain"):
        new_daemon().remove(name)
    assert (new_daemon().names(), len(ours(api))) == (["later"], 1)
    eventually(lambda: not nested.is_alive())


def test_new_sinks_get_a_new_image_and_the_old_container_goes_after_its_last_sink(api, containers, brief):
    old = containers.start("old", LIMIT)
    changed = api.create_container(IMAGE, ["touch", "/new"], labels={LABEL: f"{OWNER} image"}, network_disabled=True)
    api.start(changed)
    api.wait(changed)
    api.commit(changed["Id"], *IMAGE.split(":"))
    api.remove_container(changed)
    new = containers.start("new", LIMIT)
    time.sleep(2)
    assert [Path(f"/proc/{sink.pid}/root/new").exists() for sink in (old, new)] == [False, True]
    assert old.is_alive()
    cgroup = cgroups.memory_cgroup(old.pid)
    containers.remove("old")
    eventually(lambda: len(ours(api)) == 1 and not cgroup.parent.exists())
    assert new.is_alive()


def test_a_sink_starts_while_the_container_is_ending(api, containers, monkeypatch):
    containers.start("first", LIMIT)
    containers.remove("first")
    pid = api.inspect_container(ours(api)[0])["State"]["Pid"]
    start_sink = shared_container.SharedContainer.start_sink

    def too_late(container, *arguments):
        if container.pid == pid:
            os.kill(pid, signal.SIGTERM)
            eventually(lambda: not container.is_alive())
        return start_sink(container, *arguments)

    monkeypatch.setattr(shared_container.SharedContainer, "start_sink", too_late)
    assert containers.start("second", LIMIT).is_alive()
    assert containers.names() == ["second"]


def test_with_no_daemon_the_container_stays_for_as_long_as_it_has_a_copy(api, inside):
    """As after a rollback, whose sweep goes by the plain label."""
    script = f"""
import sys
from seamless.sink import container, shared_container
shared_container.UNUSED_SECONDS = 1
print(container.Containers({layout.DOCKER_HOST!r}, {IMAGE!r}, "", {OWNER!r}).start("one", {LIMIT}).pid, flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemon:
        sink = Sink("one", pid := int(daemon.stdout.readline()), procfs.start_time(pid))
        copy, cgroup = start_copy(inside, sink), cgroups.memory_cgroup(pid)
        daemon.kill()
    time.sleep(3)
    assert (sink.is_alive(), api.containers(all=True, filters={"label": f"{LABEL}={OWNER}"})) == (True, [])
    os.kill(copy, signal.SIGKILL)
    eventually(lambda: not (ours(api) or sink.is_alive() or cgroup.parent.exists()))
