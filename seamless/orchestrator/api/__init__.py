"""The daemon's socket and metrics. `server` takes a request, `access` checks it, and `operations` carries it out."""
