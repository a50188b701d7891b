"""Which VMs a command line names, and a command's run over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

import typer

from seamless.cli.context import client, complete_vm
from seamless.cli.output import print_error
from seamless.client import SeamlessError, UnknownVm, Unreachable, VmStatus

Vms = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[VM...]",
        help="Names in libvirt, or quoted patterns such as 'web-*', which match this host's VMs.",
        autocompletion=complete_vm,
    ),
]


def require_vms_or_all(vms: Sequence[str] | None, everything: bool) -> None:
    if bool(vms) == everything:
        raise typer.BadParameter("name the VMs or give --all, but not both" if vms else "name a VM, or give --all")


def is_pattern(word: str) -> bool:
    """The name of a VM is none, on whichever host of the fleet that is."""
    if set(word).isdisjoint("*?["):
        return False
    try:
        client().status(word)
    except SeamlessError as error:
        if str(error).startswith("there is no VM named"):  # While the fleet's directory is down it is no `UnknownVm`.
            return True
        raise
    return False


def matching(pattern: str) -> list[VmStatus]:
    """Raises `UnknownVm` if there is none."""
    if found := [vm for vm in client().statuses() if fnmatchcase(vm.name, pattern)]:
        return found
    raise UnknownVm(f"no VM on this host matches {pattern!r}; `seamless status` lists the VMs")


def for_each(vms: Iterable[str], action: Callable[[str], None], as_json: bool) -> int:
    """Returns how many there were. It goes on after one fails, and then exits with 1."""
    return _run(((vm, None) for vm in vms), action, as_json)


def for_each_match(
    words: Sequence[str],
    action: Callable[[str], None],
    as_json: bool,
    applies: Callable[[VmStatus], bool] = lambda _vm: True,
) -> int:
    """As `for_each`, where a pattern stands for those of its VMs to which the action `applies`."""
    return _run(_expand(words, applies), action, as_json)


def _expand(words: Sequence[str], applies: Callable[[VmStatus], bool]) -> Iterator[tuple[str, SeamlessError | None]]:
    taken = set(words)
    for word in words:
        try:
            if not is_pattern(word):
                yield word, None
                continue
            names = [vm.name for vm in matching(word) if vm.name not in taken and applies(vm)]
        except SeamlessError as error:
            yield word, error
        else:
            taken.update(names)
            yield from ((name, None) for name in names)


def _run(vms: Iterable[tuple[str, SeamlessError | None]], action: Callable[[str], None], as_json: bool) -> int:
    done, failed = 0, False
    for vm, obstacle in vms:
        try:
            if obstacle:
                raise obstacle
            action(vm)
            done += 1
        except Unreachable:
            raise  # It would be the same for every other VM.
        except SeamlessError as error:
            print_error(error, as_json, vm)
            failed = True
    if failed:
        raise typer.Exit(1)
    return done
