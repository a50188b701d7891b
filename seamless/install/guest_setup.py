"""What a guest needs besides the agent, and the same installation as cloud-init user data."""

import base64
import gzip
import json

from seamless.install.agent_bundle import build_agent, install_script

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


def cloud_init_user_data() -> str:
    bundle = base64.b64encode(gzip.compress(build_agent(), mtime=0)).decode()
    command = f"trap 'rm -f {_STAGED}' EXIT\n(\n{install_script()}) < {_STAGED}"
    lines = [
        "#cloud-config",
        "write_files:",
        f"  - path: {_STAGED}",
        "    permissions: '0600'",
        "    encoding: gz+b64",
        f"    content: {bundle}",
        "runcmd:",
        f"  - {json.dumps(['sh', '-c', command])}",  # JSON is YAML too.
    ]
    return "\n".join(lines) + "\n"
