"""Internal. The checks of the host for `seamless doctor`, none of which changes anything. Start at `host`."""
