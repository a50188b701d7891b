"""What a guest needs besides the agent, and the same installation as cloud-init user data."""

import base64
import gzip
import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from seamless.install.agent_bundle import build_agent, install_script
from seamless.protocol.errors import Refused

# Prints one word for each requirement that is met, and what identifies the machine.
PROBE_SCRIPT = """\
/usr/bin/python3 -ISc 'import sys; sys.exit(sys.version_info < (3, 9))' 2> /dev/null && echo has-python
[ -d /run/systemd/system ] && echo has-systemd
command -v criu > /dev/null && echo has-criu
cat /sys/class/dmi/id/product_uuid /sys/class/net/*/address 2> /dev/null
exit 0
"""

# The first release's Ansible role runs this in each guest that has no CRIU. The agent needs none.
CRIU_SCRIPT = "exit 0\n"

_STAGED = "/run/seamless-agent.pyz"
_PUBLIC_KEY = re.compile(r"(ssh|ecdsa|sk)-\S+\s+AAAA")
_FETCH = """\
import hashlib, sys, urllib.request
url, digest, path = sys.argv[1:]
agent = urllib.request.urlopen(url, timeout=120).read()
if hashlib.sha256(agent).hexdigest() != digest:
    sys.exit(f"{url} is not the agent that this user data was made for")
with open(path, "wb") as file:
    file.write(agent)
"""


def cloud_init_user_data(public_keys: Sequence[str] = (), url: str | None = None) -> str:
    """With a `url` the guest fetches the agent from there, and takes only this release's."""
    agent, script = build_agent(), f"trap 'rm -f {_STAGED}' EXIT\n"
    config: dict[str, object] = {"ssh_authorized_keys": public_keys} if public_keys else {}
    if url:
        script += shlex.join(("/usr/bin/python3", "-c", _FETCH, url, hashlib.sha256(agent).hexdigest(), _STAGED))
        script += " || exit\n"
    else:
        content = base64.b64encode(gzip.compress(agent, mtime=0)).decode()
        config["write_files"] = [{"path": _STAGED, "permissions": "0600", "encoding": "gz+b64", "content": content}]
    config["runcmd"] = [["sh", "-c", f"{script}(\n{install_script()}) < {_STAGED}"]]
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in config.items())  # JSON is YAML too.
    return "#cloud-config\n" + "".join(lines)


def read_public_keys(files: Iterable[Path]) -> list[str]:
    keys = []
    for file in files:
        try:
            lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
        except (OSError, UnicodeError) as error:
            raise Refused(f"cannot read {file}: {error}") from None
        found = [line for line in lines if line and not line.startswith("#")]
        if not found or not all(map(_PUBLIC_KEY.match, found)):
            raise Refused(f"{file} is not an OpenSSH public key; name the file that ends in .pub")
        keys += found
    return keys
