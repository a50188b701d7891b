"""Internal. The `seamless` command."""
