"""The Ansible role's `enrol.py` imports this name from whichever release a host has."""

from seamless.config.file import load_config

__all__ = ["load_config"]
