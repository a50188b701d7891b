"""The user data, with its commands run against a folder that stands for the guest."""

import base64
import functools
import gzip
import http.server
import subprocess
import threading

import pytest
import yaml

from seamless.install import guest_setup
from seamless.install.agent_bundle import build_agent, install_script
from seamless.install.guest_setup import cloud_init_user_data, read_public_keys
from seamless.protocol.errors import Refused

KEY = "ssh-ed25519 AAAAC3Nza zoë's laptop: #1"


@pytest.fixture(autouse=True)
def staged(tmp_path, monkeypatch):
    monkeypatch.setattr(guest_setup, "install_script", functools.partial(install_script, str(tmp_path / "guest")))
    monkeypatch.setattr(guest_setup, "_STAGED", str(tmp_path / "staged"))
    (enabled := tmp_path / "guest/etc/systemd/system/multi-user.target.wants").mkdir(parents=True)
    (enabled / "seamless-agent.service").symlink_to("../seamless-agent.service")
    return tmp_path / "staged"


def installed(user_data, staged):
    assert user_data.startswith("#cloud-config\n")
    config = yaml.safe_load(user_data)
    assert config["ssh_authorized_keys"] == [KEY]
    for file in config.get("write_files", ()):
        staged.write_bytes(gzip.decompress(base64.b64decode(file["content"])))
    done = subprocess.run(*config["runcmd"], capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})
    agent = staged.parent / "guest/usr/local/sbin/seamless-agent"
    assert not staged.exists()
    return agent.read_bytes() if agent.exists() else done.stderr


def test_it_carries_the_agent_and_a_login(staged):
    assert installed(cloud_init_user_data([KEY]), staged) == build_agent()


def test_with_a_url_it_is_small_and_takes_only_this_agent(tmp_path, staged):
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        user_data = cloud_init_user_data([KEY], f"http://127.0.0.1:{server.server_port}/agent?a=1&b=$x")
        assert len(user_data) < 8000
        (tmp_path / "agent").write_bytes(build_agent() + b"more")
        assert "is not the agent" in installed(user_data, staged)
        (tmp_path / "agent").write_bytes(build_agent())
        assert installed(user_data, staged) == build_agent()
        server.shutdown()


def test_a_key_is_read_as_people_save_it_and_a_private_one_is_refused(tmp_path):
    (tmp_path / "key").write_bytes(f"\ufeff# mine\r\n {KEY}\r\n\r\n".encode())
    assert read_public_keys([tmp_path / "key"]) == [KEY]
    (tmp_path / "key").write_text("-----BEGIN OPENSSH PRIVATE KEY-----\n")
    with pytest.raises(Refused, match=r"ends in \.pub"):
        read_public_keys([tmp_path / "key"])
