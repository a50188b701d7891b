"""Internal. The daemon: lifecycle, journal, idle policy, API and metrics."""
