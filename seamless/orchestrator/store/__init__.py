"""What outlasts the daemon. `records` says what is kept, and `journal` keeps it."""
