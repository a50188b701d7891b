"""Errors that reach a user. Each says what failed, why, and what to do next."""


class SeamlessError(Exception):
    """Base class. `kind` names the error in the API."""

    kind = "failed"


class Refused(SeamlessError):
    """A check said no, and nothing was changed."""

    kind = "refused"


class RolledBack(SeamlessError):
    """A park was begun and undone. The VM runs as before."""

    kind = "rolled_back"


class UnknownVm(Refused):
    """No such VM, or none that the caller may know of."""

    kind = "unknown_vm"

    @classmethod
    def named(cls, name: str) -> "UnknownVm":
        return cls(f"there is no VM named {name!r}; `seamless status` lists the VMs")


class BadMessage(SeamlessError):
    """Input that does not follow its format."""

    kind = "bad_message"
