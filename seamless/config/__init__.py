"""Internal. The configuration. `settings` declares every key, and `file` reads them and finds those of each VM."""
