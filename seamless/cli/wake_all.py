"""The ways of `seamless wake --all`, for a host whose VMs may not all fit in memory, or whose daemon is gone."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import typer

from seamless.cli.output import note, print_error, print_json, say, show_progress
from seamless.cli.wording import size
from seamless.client import Client, Refused, SeamlessError, Unparked, Unreachable, VmStatus


def needs_waking(vm: VmStatus) -> bool:
    return vm.state in ("parking", "parked", "waking", "failed")


def parked_names(daemon: Client, force: bool = False) -> list[str]:
    """Raises `Refused` if they would not all fit."""
    with _pointing_to_rescue():
        parked = [each for each in daemon.statuses() if needs_waking(each)]
    if parked and parked[0].shortfall_bytes and not force:
        raise Refused(
            f"waking all parked VMs would leave the host {size(parked[0].shortfall_bytes)} short of memory, so none "
            "was woken; stop or move some VMs, or run `seamless wake --all --save`, which saves the excess to disk"
        )
    return [each.name for each in parked]


def wake_or_save(request: Callable[..., list[Unparked]], as_json: bool) -> None:
    with _pointing_to_rescue():
        outcomes = request(progress=None if as_json else show_progress)
    if not outcomes and not as_json:
        say("No VM is parked.")
    for each in outcomes:
        if each.problem:
            print_error(SeamlessError(each.problem), as_json, each.name)
        elif as_json:
            print_json(each)
        elif each.state == "saved":
            say(f"{each.name} is saved to disk; `virsh start {each.name}` resumes it.")
        else:
            say(f"{each.name} is {each.state}{' on disk' * (each.state == 'parked')}.")
    if any(each.problem for each in outcomes):
        raise typer.Exit(1)


def rescue(config: Path | None, as_json: bool) -> None:
    from seamless.orchestrator.rescue import rescue as rescue_all

    rescue_all(config, note if as_json else say)
    if as_json:
        print_json({"rescued": True})


@contextlib.contextmanager
def _pointing_to_rescue() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise Unreachable(
            f"{error}. If the daemon cannot run, `seamless wake --all --rescue` on its host wakes the VMs without it"
        ) from error
