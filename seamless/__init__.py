"""SEaMLESS. The public Python interface is `seamless.client`; every other module is internal."""
