"""The `phalanx` command and its subcommands."""
