"""Internal. Diverts, holds and releases a VM's packets. Start at `gate`, and then `diversion`."""
