"""Internal. Runs in the VM, on Python 3.9 and its standard library: discover, checkpoint, graft."""
