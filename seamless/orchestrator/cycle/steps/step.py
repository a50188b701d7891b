"""What a step of a park is."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from seamless.orchestrator.guest.guest import Capability

Made = Mapping[str, Any] | None  # by the field of `ParkRecord`


@dataclass(frozen=True)
class Step(abc.ABC):
    """A step's fields are what it needs. Each is given the part of the `Cycle` that has its name."""

    name: ClassVar[str]  # The journal stores it, so it never changes.
    doing: ClassVar[str]
    needs: ClassVar[Capability] = Capability.NONE  # The step is left out for a guest that lacks this.
    vital: ClassVar[bool] = False  # Giving up on its undo would leave the VM unreachable or short of memory.

    @abc.abstractmethod
    def do(self) -> Made:
        """What it returns is journalled. Anything that the undo needs, it journals itself before it acts."""

    def undo(self) -> None:  # noqa: B027
        """Once the VM runs again. It can be repeated, and may follow a `do` that was cut short or never began."""
