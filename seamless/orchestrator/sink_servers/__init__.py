"""Internal. Sinks on other machines: the server, the daemon's link to one, and the choice among them."""
