"""The manual's `console` blocks, run against the lab: each command works, and prints what the page shows."""

import re
import shlex
from pathlib import Path

import pytest

from tests.driving import on_client
from tests.vm.real_vm import seamless

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|first line only): .* -->\n)?```console\n((?:.*\n)*?)```")
PROMPT = re.compile(r"^(client|vm1|)\$ (.*)\n", re.MULTILINE)
QUANTITY = re.compile(r"\d[\d.,:-]*(?: ?(?:[KMG]iB|ms|min|[smhd])\b ?)?")


def session(page):
    """Each command, with the machine that it runs on and the lines that it should print."""
    for mark, block in BLOCK.findall(page.read_text()):
        parts = PROMPT.split(block) if mark != "not run" else []
        for machine, command, shown in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            yield machine, command, shown.splitlines()[: 1 if mark else None]


def shape(line):
    """Without its numbers, their units and its spacing."""
    return re.sub(r"#+", "#", re.sub(r"\s", "", QUANTITY.sub("#", line)))


def output_of(vm, machine, command):
    if machine == "client":
        return on_client("sh", "-c", command)
    if machine == "vm1":
        return vm.run(f"{command} 2>&1")
    program, *arguments = shlex.split(command)
    assert program == "seamless"
    done = seamless(*arguments, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stderr + done.stdout


def restore(vm, overrides):
    vm.run("seamless-agent inhibit --end")
    vm.api.policy(vm.name, dict.fromkeys(vm.api.policy(vm.name).overrides) | overrides)


@pytest.mark.parametrize("page", [page for page in PAGES if any(session(page))], ids=lambda page: page.stem)
def test_a_page_shows_what_its_commands_print(vm, page, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    vm.opened.callback(restore, vm, vm.api.policy(vm.name).overrides)
    for machine, command, shown in session(page):
        printed = output_of(vm, machine, command)
        shapes = [shape(line) for line in printed.splitlines()]
        for line in shown:
            pattern = ".*".join(map(re.escape, shape(line).split("…")))
            assert not pattern or any(re.fullmatch(pattern, each) for each in shapes), f"{command}\n{line}\n{printed}"
