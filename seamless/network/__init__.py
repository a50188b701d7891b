"""Internal. Divert, hold and release a VM's packets."""
