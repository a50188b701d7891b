"""Internal. Puts the agent into a guest (start at `enrolment`) and the daemon under systemd (`host_units`)."""
