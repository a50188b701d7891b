"""Internal. What the daemon and the sink server need as services: `start`, `logs`, `workers` and `faults`."""
