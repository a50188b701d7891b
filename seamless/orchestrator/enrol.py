"""The Ansible role's `enrol.py` imports these names from whichever release a host has."""

from seamless.hypervisor import channel
from seamless.install import guest_setup

__all__ = ["channel", "guest_setup"]
