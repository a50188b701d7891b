"""The Ansible role's `enrol.py` imports these names from whichever release a host has."""

from seamless.install.agent_bundle import build_agent, install_script, uninstall_script, unit_text

__all__ = ["build_agent", "install_script", "uninstall_script", "unit_text"]
