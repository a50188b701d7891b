"""Internal. Runs in the VM, on Python 3.9 alone, to discover, checkpoint and graft. Start at `requests`."""
