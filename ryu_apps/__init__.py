"""Internal. The OpenFlow 1.3 app."""
