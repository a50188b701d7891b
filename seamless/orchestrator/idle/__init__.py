"""Automatic parking. `policy` decides from the samples, `parker` acts on that, and `alarms` says when to wake."""
