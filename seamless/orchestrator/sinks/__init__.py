"""Where a VM's sink runs (`placing`), which gateways get a copy (`choose`), and their way out and home (`copies`)."""
