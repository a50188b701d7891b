"""Internal. The `seamless` command. `main` lists the subcommands."""
