"""Shares the host's memory (`admission`) and CPUs (`turns`) between parks and wakes."""
