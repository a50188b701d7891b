"""The manual's links lead somewhere, and its command lines are ones that the program takes."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest
from typer.main import get_command

from seamless.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def command_lines(page):
    for language, block in BLOCK.findall(page.read_text()):
        start = r"^\$ " if language == "console" else r"(?:^|\$\()"
        for line in re.findall(rf'{start}seamless (.*?)(?:\)".*)?$', block, re.MULTILINE):
            yield list(takewhile(lambda word: word not in ("|", ">", "&&"), shlex.split(line, comments=True)))


def parse(words):
    """Raises a usage error as the program would, and runs no command."""
    command, context = get_command(app), None
    while hasattr(command, "commands"):
        _, rest, _ = command.make_parser(context := command.context_class(command, context)).parse_args(words)
        _, command, words = command.resolve_command(context, rest)
    command.make_context(command.name, words, context)


@each_page
def test_every_link_and_anchor_resolves(page):
    broken = [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_linked_from_another():
    assert set(PAGES[1:]) <= {target for page in PAGES for target, _ in links(page) if target != page}


@each_page
def test_every_command_line_parses(page):
    for words in command_lines(page):
        print("seamless", *words)
        parse(words)


@pytest.mark.parametrize("line", ["prak vm1", "park vm1 --deep", "park vm1 --strategy tape", "lab upp", "why"])
def test_a_wrong_command_line_is_noticed(line):
    with pytest.raises(Exception, match=r"No such|Missing|is not one of"):
        parse(line.split())
