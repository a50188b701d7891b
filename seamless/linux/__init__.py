"""Internal. Kernel interfaces for x86-64. Part of the agent, so Python 3.9 and its standard library only."""
