"""The steps of a park, each in a file with its undo. `step` says what a step is, and `strategies` orders them."""
