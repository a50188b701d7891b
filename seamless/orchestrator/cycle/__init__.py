"""One VM from a park to the end of its wake. Start at `state`, and then read `lifecycle`, `park` and `wake`."""
