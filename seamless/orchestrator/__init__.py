"""Internal. The daemon. `daemon` puts its parts together; to see what they do, start at `cycle`."""
