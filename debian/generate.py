"""Write the packages' files that derive from the source: the agent, the units, the completions and the man pages."""

import re
import sys
from pathlib import Path

from typer.completion import get_completion_script  # type: ignore[attr-defined]

from seamless.install import host_units
from seamless.install.agent_bundle import AGENT_PATH, build_agent, unit_text
from seamless.linux.programs import run
from seamless.protocol.release import VERSION

MAN_PAGES = {
    "seamless.1": ("commands", "park and wake KVM guests"),
    "seamless.toml.5": ("configuration", "the configuration of SEaMLESS"),
    "seamless-agent.1": ("guest-agent", "the guest's side of SEaMLESS"),
}


def man_page(file: str, source: str, summary: str) -> str:
    """Tables become lists, which fit a terminal."""
    name, _, section = file.rpartition(".")
    text = Path(f"docs/reference/{source}.md").read_text().partition("\n")[2]
    text = re.sub(r"\[([^\]\n]+)\]\([^)\s]+\)", r"\1", text)
    text = re.sub(r"(?m)(^\|.*\n)+", lambda table: as_list(table[0]), re.sub(r"(?m)^#(?=#+ )", "", text))
    page = f"# NAME\n\n{name} - {summary}\n\n# DESCRIPTION\n{text}"
    facts = (f"-Mtitle={name.upper()}", f"-Msection={section}", f"-Msource=SEaMLESS {VERSION}")
    return run("lowdown", "-sTman", "--out-no-smarty", *facts, stdin=page.encode())


def as_list(table: str) -> str:
    split = (re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines())
    rows = [[cell.strip().replace("\\|", "|") for cell in row] for row in split]
    (_, *headings), entries = rows[0], []
    for term, *cells in rows[2:]:
        labelled = (f"{heading}: {cell}." for heading, cell in zip(headings, cells[:-1], strict=False))
        entries.append(f"{term}\n: {' '.join((*labelled, cells[-1]))}\n")
    return "\n".join(entries)


def main(folder: Path) -> None:
    (folder / "seamless-agent").write_bytes(build_agent())
    (folder / "seamless-agent").chmod(0o755)
    files = host_units.unit_texts(Path("/usr/bin/seamless"), None, None)
    files["seamless-agent.service"] = unit_text("seamless-agent.service").replace(AGENT_PATH, "/usr/bin/seamless-agent")
    for shell, name in (("bash", "bash/seamless"), ("zsh", "_seamless"), ("fish", "seamless.fish")):
        files[name] = get_completion_script(prog_name="seamless", complete_var="_SEAMLESS_COMPLETE", shell=shell) + "\n"
    files.update((file, man_page(file, *about)) for file, about in MAN_PAGES.items())
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


main(Path(sys.argv[1]))
