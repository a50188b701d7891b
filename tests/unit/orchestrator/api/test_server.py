"""The API server, spoken to in its wire format."""

import json
import os
import socket
import stat
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamless.orchestrator.api.access import Credentials, peer_credentials
from seamless.orchestrator.api.request import OPERATIONS, VM_OPERATIONS, parse_request
from seamless.orchestrator.api.server import ApiServer
from seamless.protocol.api import Event, Progress
from seamless.protocol.errors import BadMessage, Refused
from seamless.service.workers import Workers
from tests.unit.fake_service import PATIENCE_SECONDS, TENANT, TENANT_GROUP, TENANT_NAME, FakeService, call_as, serving


@pytest.fixture
def service():
    return FakeService()


@pytest.fixture
def path(service):
    with serving(service) as path:
        yield path


@pytest.fixture
def tenant(monkeypatch):
    call_as(monkeypatch, TENANT)


def line(op, **fields):
    return json.dumps({"version": 1, "op": op, **fields}).encode() + b"\n"


def send(path, data):
    """The replies as a file, which is the connection's last holder."""
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(PATIENCE_SECONDS)
        peer.connect(str(path))
        if data:
            peer.sendall(data)
        return peer.makefile("rb")


def first_reply(path, data):
    with send(path, data) as replies:
        return json.loads(replies.readline())


def ask(path, op, **fields):
    with send(path, line(op, **fields)) as replies:
        return [json.loads(reply) for reply in replies]


def test_a_park_sends_progress_and_then_its_result(path, service):
    progress, result = ask(path, "park", vm="vm1", strategy="ram")
    assert progress == {"progress": {"vm": "vm1", "step": "check", "message": "checking"}}
    assert result["result"]["state"] == "parked"
    assert service.parks == [("vm1", "ram", False)]


def test_the_kernel_names_the_caller():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert peer_credentials(ours) == Credentials(os.geteuid(), frozenset({os.getegid(), *os.getgroups()}))


@pytest.mark.parametrize("op", [*VM_OPERATIONS, "status", "events"])
def test_anothers_vm_looks_exactly_like_a_missing_one(path, service, tenant, op):
    def answer():
        with send(path, line(op, vm="vm2", changes={"owners": TENANT_NAME})) as replies:
            return replies.read()

    foreign = answer()
    del service.vms["vm2"]
    assert json.loads(foreign)["error"]["kind"] == "unknown_vm"
    assert answer() == foreign
    assert (service.parks, service.held, service.overrides) == ([], [], {})


@pytest.mark.parametrize("owner", [TENANT_NAME, TENANT_GROUP])
def test_an_owner_controls_their_vm_and_sees_no_other(path, service, tenant, owner):
    service.owned_by = {"vm1": (owner,), "vm2": ("root", "@root")}
    assert ask(path, "names") == [{"result": ["vm1"]}]
    assert [(vm["name"], vm["shared_bytes"]) for vm in ask(path, "status")[0]["result"]] == [("vm1", 0)]
    for op, state in (("park", "parked"), ("wake", "running")):
        result = ask(path, op, vm="vm1")[-1]["result"]
        assert (result["state"], result["shared_bytes"]) == (state, 0)


def test_a_group_of_the_calling_process_counts(path, service, monkeypatch):
    service.owned_by = {"vm2": ("@root",)}
    call_as(monkeypatch, Credentials(3_999_999_999, frozenset({0})))
    assert ask(path, "names") == [{"result": ["vm2"]}]


def test_a_tenant_follows_only_their_own_events(path, service, tenant):
    service.owned_by[""] = (TENANT_NAME,)
    for vm in ("vm2", "", "vm1"):
        service.coming.put(Event(3.0, vm, "woke", f"new in {vm}"))
    with send(path, line("events", follow=True)) as replies:
        assert [json.loads(replies.readline())["event"]["message"] for _ in range(2)] == ["first", "new in vm1"]
    assert service.unfollowed.wait(PATIENCE_SECONDS)


@pytest.mark.parametrize("key", ["owners", "copies", "copy_max_bytes", "Owners", " owners"])
@pytest.mark.parametrize("value", ["on", None])
def test_a_tenant_cannot_change_the_operators_settings(path, service, tenant, key, value):
    assert ask(path, "policy", vm="vm1", changes={"idle_after": "20s", key: value})[0]["error"]["kind"] == "refused"
    assert service.overrides == {}


def test_a_tenant_sets_the_idle_time_but_cannot_reload(path, service, tenant):
    ask(path, "policy", vm="vm1", changes={"idle_after": "20s"})
    assert ask(path, "reload")[0]["error"]["kind"] == "refused"
    assert (service.overrides, service.reloads) == ({"idle_after": "20s"}, 0)


@pytest.mark.parametrize("leaves", [True, False])
def test_a_park_outlasts_a_client_that_leaves_or_stops_reading(path, service, leaves):
    proceed = threading.Event()

    def flood(progress):
        proceed.wait(PATIENCE_SECONDS)
        for _ in range(50):
            progress(Progress("vm1", "step", "x" * 100_000))

    service.during_park = flood
    with send(path, line("park", vm="vm1")) as replies:
        if leaves:
            replies.close()
        proceed.set()
        assert service.parked.wait(PATIENCE_SECONDS)
        if not leaves:
            assert [json.loads(reply) for reply in replies][-1]["result"]["state"] == "parked"


def test_keep_awake_lasts_as_long_as_the_connection(path, service):
    with send(path, line("keep_awake", vm="vm1", reason="a backup")) as replies:
        assert json.loads(replies.readline()) == {"held": True}
        ask(path, "names")
        assert service.held == [("vm1", "a backup")]
        assert not service.released.is_set()
    assert service.released.wait(PATIENCE_SECONDS)


def test_an_unexpected_exception_is_logged_and_not_passed_on(path, service, caplog):
    def fail(_progress):
        raise OSError("a secret of vm2")

    service.during_park = fail
    (reply,) = ask(path, "park", vm="vm1")
    assert reply["error"]["kind"] == "failed"
    assert "secret" not in reply["error"]["message"]
    assert "a secret of vm2" in caplog.text


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\xff\n", "JSON"),
        (b"[" * 20_000 + b"\n", "JSON"),
        (b"[]\n", "object"),
        (b'{"version": 2, "op": "names"}\n', "version"),
        (b"x" * 70_000, "at most"),
        (line("destroy"), '"op"'),
        (line("park"), '"vm"'),
        (line("park", vm="vm1", dryrun=True), "dryrun"),
        (line("park", vm="vm1", strategy="tape"), "strategy"),
        (line("wake", vm="vm1", dry_run=True), "dry run"),
        (line("wake", vm="vm1\0"), "printable"),
        (line("policy", vm="vm1", changes={"idle_after": 20}), "expected str"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained(path, service, data, complaint):
    error = first_reply(path, data)["error"]
    assert (error["kind"], service.parks) == ("bad_message", [])
    assert complaint in error["message"]


def test_an_unfinished_request_is_given_up(service):
    with serving(service, timeout_seconds=0.05) as path:
        assert "no whole request" in first_reply(path, b"")["error"]["message"]


@pytest.mark.parametrize("limit", ["connections_per_tenant", "connections_of_all_tenants"])
def test_a_tenant_at_the_limit_does_not_lock_the_operator_out(service, monkeypatch, tenant, limit):
    with serving(service, **{limit: 1}) as path, send(path, line("keep_awake", vm="vm1")) as held:
        held.readline()
        assert first_reply(path, b"")["error"]["kind"] == "refused"
        call_as(monkeypatch, Credentials(0, frozenset()))
        assert ask(path, "names") == [{"result": ["vm1", "vm2"]}]


def test_a_live_daemon_keeps_its_socket(path, service):
    second = ApiServer(service, path, Workers())
    with pytest.raises(Refused, match="another daemon"):
        second.start()
    second.close()
    assert ask(path, "names") == [{"result": ["vm1", "vm2"]}]


def test_a_stale_socket_is_replaced_by_one_that_all_may_use(path, service):
    stale = path.with_name("stale.sock")
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(stale))
    server = ApiServer(service, stale, Workers())
    server.start()
    assert stat.S_IMODE(stale.stat().st_mode) == 0o666
    assert ask(stale, "names") == [{"result": ["vm1", "vm2"]}]
    server.close()
    assert not stale.exists()


def test_another_kind_of_file_is_left_alone(tmp_path, service):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(Refused, match="not a socket"):
        ApiServer(service, tmp_path / "file", Workers()).start()
    assert (tmp_path / "file").read_text() == "kept"


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)
_REQUESTS = st.fixed_dictionaries(
    {"version": st.just(1), "op": st.sampled_from(OPERATIONS) | _VALUES},
    optional=dict.fromkeys(("vm", "strategy", "dry_run", "follow", "reason", "changes"), _VALUES),
)


@settings(max_examples=200, deadline=None, database=None)
@given(st.binary() | _REQUESTS.map(lambda request: json.dumps(request).encode()))
def test_the_parser_gives_a_sound_request_or_a_bad_message(data):
    try:
        request = parse_request(data)
    except BadMessage as error:
        assert str(error)
    else:
        assert request.op in OPERATIONS
        assert isinstance(request.vm, str) or request.op not in VM_OPERATIONS
