"""Internal. The sandbox that stands in for a parked VM: restore, sandbox and delta. Start at `host`."""
