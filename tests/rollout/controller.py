"""Run the playbooks as an operator would, from the controller's namespace."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from seamless.lab import images, layout
from tests.rollout.artefacts import ANSIBLE, wheelhouse
from tests.rollout.clean_host import ON_CONTROLLER, SSH_CONFIG, CleanHost

FOLDER = layout.STATE / "controller"
SECRETS = FOLDER / ".seamless"


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str

    @property
    def changed(self) -> dict[str, int]:
        """The number of changed tasks, for each host in the recap."""
        rows = re.findall(r"^(\S+) +: ok=\d+ +changed=(\d+)", self.output, re.MULTILINE)
        assert rows, self.output
        return {host: int(count) for host, count in rows}

    def says(self, words: str) -> bool:
        """Ansible folds long messages."""
        return words in " ".join(self.output.split())


def entry(host: CleanHost, **variables: object) -> dict[str, object]:
    return {"ansible_host": host.address, "seamless_swap_file": host.swap_file, **variables}


def write_inventory(groups: dict[str, dict[str, dict[str, object]]], **variables: object) -> None:
    common = {
        "ansible_user": "root",
        "ansible_ssh_common_args": f"-F {SSH_CONFIG}",
        "seamless_wheelhouse": str(wheelhouse()),
        "seamless_sink_archive": str(images.sink_archive(print)),
        "seamless_swap_mib": 64,
    }
    inventory = {"all": {"vars": common | variables}, **{group: {"hosts": hosts} for group, hosts in groups.items()}}
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "inventory.json").write_text(json.dumps(inventory, default=str))


def play(playbook: str, *options: str, fails: bool = False, **variables: object) -> Outcome:
    command = [
        *(*ON_CONTROLLER, Path(sys.executable).with_name("ansible-playbook"), "--inventory", FOLDER / "inventory.json"),
        *("--extra-vars", json.dumps(variables, default=str), *options, playbook),
    ]
    # SSH's control sockets need a short path.
    environment = {**os.environ, "ANSIBLE_HOME": str(FOLDER), "ANSIBLE_SSH_CONTROL_PATH_DIR": str(layout.STATE / "cp")}
    log = layout.LOGS / f"{playbook}-{time.time_ns()}.log"
    started = time.monotonic()
    with log.open("wb") as output:
        status = subprocess.run(
            command, cwd=ANSIBLE, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=1800
        ).returncode
    outcome = Outcome(status, log.read_text())
    print(f"{playbook} {' '.join(options)}: status {status} after {time.monotonic() - started:.0f} s")
    assert bool(status) == fails, outcome.output[-6000:]
    return outcome
