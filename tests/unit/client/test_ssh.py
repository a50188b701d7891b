"""The client over SSH, against a paramiko server on loopback that runs the real `seamless api-proxy`."""

import base64
import os
import socket
import subprocess
import sys
import sysconfig
import threading
from contextlib import ExitStack, nullcontext, suppress

import paramiko
import pytest

from seamless.client import Client, Refused, Unreachable
from seamless.linux.programs import run
from seamless.ssh import Identity, connect
from tests.unit.fake_service import PATIENCE_SECONDS, FakeService, serving


def background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def relay(read, write, finish):
    with suppress(OSError, EOFError):
        while data := read(65536):
            write(data)
    with suppress(OSError, EOFError):
        finish()


class Certified:
    """A host key that shows its certificate, which paramiko's server cannot."""

    def __init__(self, key, blob):
        self.blob, self._key = blob, key

    def asbytes(self):
        return self.blob

    def sign_ssh_data(self, data, _algorithm):
        return self._key.sign_ssh_data(data)


class Server(paramiko.ServerInterface):
    def __init__(self, user_key, api_socket):
        self.user_key = user_key
        self.host_keys = [paramiko.ECDSAKey.generate(), paramiko.ECDSAKey.generate(bits=384)]
        self.environment = {"SEAMLESS_SOCKET": str(api_socket), "PATH": sysconfig.get_path("scripts")}
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.name = f"[127.0.0.1]:{self.port}"
        self.url = f"ssh://alice@127.0.0.1:{self.port}"
        self.logins = []
        self.most_channels = self.certified = None
        self.is_jump_host = False
        background(self._accept)

    def _accept(self):
        with suppress(OSError):
            while True:
                background(self._serve, self.listener.accept()[0])

    def _serve(self, route):
        transport = paramiko.Transport(route)
        for key in self.host_keys:
            transport.add_server_key(key)
        if self.certified:
            transport.server_key_dict["ssh-ed25519-cert-v01@openssh.com"] = self.certified
        transport.start_server(threading.Event(), self)
        if self.is_jump_host:
            self.is_jump_host = False
            channel = transport.accept(PATIENCE_SECONDS)
            with socket.create_connection(("127.0.0.1", self.port)) as onward:  # It is its own next hop.
                background(relay, onward.recv, channel.sendall, channel.close)
                relay(channel.recv, onward.sendall, lambda: onward.shutdown(socket.SHUT_RDWR))

    def get_allowed_auths(self, username):
        return "publickey"

    def check_auth_publickey(self, username, key):
        if key != self.user_key:
            return paramiko.AUTH_FAILED
        self.logins.append(username)
        return paramiko.AUTH_SUCCESSFUL

    def check_channel_request(self, kind, chanid):
        is_full = self.most_channels is not None and chanid >= self.most_channels
        return paramiko.OPEN_FAILED_CONNECT_FAILED if is_full else paramiko.OPEN_SUCCEEDED

    def check_channel_direct_tcpip_request(self, chanid, origin, destination):
        self.forwarded_to = destination
        return paramiko.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel, command):
        background(self._run, channel, command)
        return True

    def _run(self, channel, command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        request = channel.recv(65536)  # The client sends it once it knows that the command was accepted.
        with subprocess.Popen(command, shell=True, bufsize=0, env=self.environment, **pipes) as child:
            with suppress(OSError):
                child.stdin.write(request)
            background(relay, channel.recv, child.stdin.write, child.stdin.close)
            relay(child.stdout.read, channel.sendall, child.wait)
            relay(child.stderr.read, channel.sendall_stderr, channel.close)


@pytest.fixture
def service():
    return FakeService()


@pytest.fixture
def ssh_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh"


@pytest.fixture
def server(service, ssh_dir):
    key = paramiko.ECDSAKey.generate()
    key.write_private_key_file(str(ssh_dir / "id_ecdsa"))
    with serving(service) as path:
        server = Server(key, path)
        trust(ssh_dir, (server.name, server.host_keys[0]))
        with server.listener:
            yield server
            server.listener.shutdown(socket.SHUT_RDWR)


def trust(ssh_dir, *entries):
    lines = [f"{hosts} {key.get_name()} {key.get_base64()}\n" for hosts, key in entries]
    (ssh_dir / "known_hosts").write_text("".join(lines))


def test_a_service_uses_its_own_key_and_nothing_of_the_users(server, ssh_dir, tmp_path):
    identity = Identity(tmp_path / "id", tmp_path / "known_hosts")
    with pytest.raises(Refused, match="there is no SSH key"):
        connect(server.url, identity)
    paramiko.ECDSAKey.generate().write_private_key_file(str(identity.key))
    with pytest.raises(Refused, match="not in known_hosts"):
        connect(server.url, identity)
    trust(tmp_path, (server.name, server.host_keys[0]))
    with pytest.raises(Refused, match="authorized_keys"):
        connect(server.url, identity)
    server.user_key.write_private_key_file(str(identity.key))
    connect(server.url, identity).close()
    assert server.logins == ["alice"]


def test_calls_share_one_login(server, service):
    steps = []
    with Client(host=server.url) as client:
        assert client.park("vm1", progress=steps.append) == service.vms["vm1"]
        with client.keep_awake("vm1"):
            assert not service.released.is_set()
        assert service.released.wait(PATIENCE_SECONDS)
    assert (len(steps), server.logins) == (1, ["alice"])


@pytest.mark.parametrize(("variable", "cure"), [("PATH", "on the PATH"), ("SEAMLESS_SOCKET", "no daemon is listening")])
def test_a_host_without_the_program_or_the_daemon_says_so(server, tmp_path, variable, cure):
    server.environment[variable] = str(tmp_path / "no")
    with Client(host=server.url) as client, pytest.raises(Unreachable, match=cure):
        client.names()


def test_unknown_changed_and_revoked_host_keys_are_refused_before_the_login(server, ssh_dir):
    key = server.host_keys[0]
    for entries, cure in (
        ([], f"run `ssh -p {server.port} alice@127.0.0.1` once"),
        ([(f"*,!{server.name}", key)], "not in known_hosts"),
        ([(server.name, paramiko.ECDSAKey.generate())], "ssh-keygen -f"),
        ([(server.name, key), ("@revoked *", key)], "revoked"),
    ):
        trust(ssh_dir, *entries)
        with pytest.raises(Refused, match=cure):
            connect(server.url)
    assert server.logins == []


def test_hashed_names_patterns_and_a_less_preferred_key_type_are_known(server, ssh_dir):
    for hosts in (paramiko.HostKeys.hash_host(server.name), "other,[127.0.0.?]:*"):
        trust(ssh_dir, ("@cert-authority *", server.user_key), (hosts, server.host_keys[1]))
        connect(server.url).close()
    assert server.logins == ["alice", "alice"]


def test_a_refused_key_names_the_cure(server, ssh_dir):
    server.user_key = paramiko.ECDSAKey.generate()
    with pytest.raises(Refused, match="ssh-add"):
        connect(server.url)


def test_the_config_gives_host_user_port_and_key(server, ssh_dir):
    (ssh_dir / "id_ecdsa").rename(ssh_dir / "work")
    (ssh_dir / "config").write_text(
        f"Host Rack1\n HostName 127.0.0.1\n Port {server.port}\n User bob\n"
        " IdentityFile ~/.ssh/absent\n IdentityFile ~/.ssh/work\n"
    )
    connect("Rack1").close()
    connect("ssh://carol@Rack1").close()
    assert server.logins == ["bob", "carol"]


def test_the_config_may_include_other_files(server, ssh_dir):
    (ssh_dir / "racks.conf").write_text("Host 127.0.0.1\n User bob\nHost other\n User eve\n")
    (ssh_dir / "config").write_text(f"Include *.conf\nIdentityFile ~/.ssh/work\nPort {server.port}\n")
    (ssh_dir / "id_ecdsa").rename(ssh_dir / "work")
    connect("127.0.0.1").close()
    assert server.logins == ["bob"]


def test_the_config_is_read_as_openssh_reads_it(server, ssh_dir):
    (ssh_dir / "id_ecdsa").rename(ssh_dir / "bob's key")
    (ssh_dir / "config").write_text(
        f"Host rack1 # in the cellar\r\n  HostName 127.0.0.1 # its address\r\n  Port={server.port}\r\n"
        'Match host 127.0.0.1 !user eve\r\n  User bob\r\n  IdentityFile "%d/.ssh/%r\'s key"\r\n'
        "Match exec false\r\n  HostKeyAlias other\r\n"
    )
    connect("rack1").close()
    assert server.logins == ["bob"]
    (ssh_dir / "config").write_text("Prot 22\n")
    with pytest.raises(Refused, match=r"line 1: Bad configuration option: prot"):
        connect("rack1")


def test_a_client_without_openssh_uses_the_default_keys(server, monkeypatch):
    monkeypatch.setenv("PATH", "")
    connect(server.url).close()
    assert server.logins == ["alice"]


@pytest.mark.parametrize(
    ("signing", "records", "complaint"),
    [
        ("-h -n 127.0.0.1", "@cert-authority 127.* {ca}", None),
        ("-h -n other", "@cert-authority * {ca}", "does not name 127.0.0.1"),
        ("-h -n 127.0.0.1 -V -2d:-1d", "@cert-authority * {ca}", "expired"),
        ("-n 127.0.0.1", "@cert-authority * {ca}", "not a plain host certificate"),
        ("-h -n 127.0.0.1", "@cert-authority * {host}", "no @cert-authority"),
        ("-h -n 127.0.0.1", "@cert-authority other {ca}", "not in known_hosts"),
        ("-h -n 127.0.0.1", "@cert-authority * {ca}@revoked * {ca}", "not in known_hosts"),
        ("-h -n 127.0.0.1", "@cert-authority * {ca}@revoked * {host}", "revoked"),
        ("-h -n 127.0.0.1", "@cert-authority * {ca}@revoked * {host-cert}", "revoked"),
        ("-h -n 127.0.0.1 -t ssh-rsa", "@cert-authority * {ca}", "signed with 'ssh-rsa'"),
        ("-h -n 127.0.0.2", "@cert-authority * {ca}", "signature is false"),
    ],
)
def test_a_host_certificate_counts_if_an_authority_vouches_for_this_host_now(
    server, ssh_dir, signing, records, complaint
):
    certify(server, ssh_dir, signing, records)
    with pytest.raises(Refused, match=complaint) if complaint else nullcontext():
        connect(server.url).close()
    assert server.logins == ([] if complaint else ["alice"])


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("revoked", ["ca", "host", "host-cert", "other"])
def test_revoked_host_keys_are_refused(server, ssh_dir, revoked, is_binary):
    certify(server, ssh_dir, "-h -n 127.0.0.1 -z 7", "@cert-authority * {ca}")
    run("ssh-keygen", "-qN", "", "-f", ssh_dir / "other", "-t", "ed25519")
    listing = ssh_dir / f"{revoked}.pub"
    if is_binary:
        run("ssh-keygen", "-kf", ssh_dir / "krl", listing)
    (ssh_dir / "config").write_text(f"RevokedHostKeys {ssh_dir / 'krl' if is_binary else listing}\n")
    with nullcontext() if revoked == "other" else pytest.raises(Refused, match="is revoked in"):
        connect(server.url).close()
    assert server.logins == (["alice"] if revoked == "other" else [])


def certify(server, ssh_dir, signing, records):
    for name, kind in (("ca", "rsa -b 2048"), ("host", "ed25519")):
        run("ssh-keygen", "-qN", "", "-f", ssh_dir / name, "-t", *kind.split())
    run("ssh-keygen", "-qs", ssh_dir / "ca", "-I", "rack1", *signing.split(), ssh_dir / "host.pub")
    server.host_keys = [key := paramiko.Ed25519Key(filename=str(ssh_dir / "host"))]
    server.certified = Certified(key, base64.b64decode((ssh_dir / "host-cert.pub").read_text().split()[1]))
    server.certified.blob = server.certified.blob.replace(b"127.0.0.2", b"127.0.0.1")
    keys = {name: (ssh_dir / f"{name}.pub").read_text() for name in ("ca", "host", "host-cert")}
    (ssh_dir / "known_hosts").write_text(records.format(**keys))


def test_calls_beyond_the_servers_limit_of_channels_get_another_login(server):
    server.most_channels = 2
    with Client(host=server.url) as client, ExitStack() as held:
        for _ in range(3):
            held.enter_context(client.keep_awake("vm1"))
    assert server.logins == ["alice", "alice"]


def test_proxy_jump(server, ssh_dir):
    server.is_jump_host = True
    (ssh_dir / "config").write_text(f"Host inner\n HostName 127.0.0.1\n ProxyJump gate@127.0.0.1:{server.port}\n")
    connect(f"alice@inner:{server.port}").close()
    assert (server.logins, server.forwarded_to) == (["gate", "alice"], ("127.0.0.1", server.port))


def test_proxy_command(server, ssh_dir):
    (ssh_dir / "proxy.py").write_text(
        "import os, select, socket, sys\n"
        "far = socket.create_connection((sys.argv[1], int(sys.argv[2]))).detach()\n"
        "open(sys.argv[0] + '.pid', 'w').write(str(os.getpid()))\n"
        "while data := os.read(end := select.select([0, far], [], [])[0][0], 65536):\n"
        "    os.write(1 if end else far, data)\n"
    )
    (ssh_dir / "config").write_text(f"ProxyCommand {sys.executable} {ssh_dir}/proxy.py %h %p\n")
    connect(server.url).close()
    assert server.logins == ["alice"]
    assert not os.path.exists(f"/proc/{(ssh_dir / 'proxy.py.pid').read_text()}")


@pytest.mark.parametrize("target", ["", "ssh://", "http://127.0.0.1", "127.0.0.1:x", "a b", "a:pw@127.0.0.1", "-oX"])
def test_a_malformed_target_is_refused(ssh_dir, target):
    with pytest.raises(Refused, match="not an SSH address"):
        connect(target)
