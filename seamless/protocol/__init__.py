"""Internal. Versioned messages between the parts. Part of the agent, so Python 3.9 only."""
