"""The `phalanx` command, which puts the router and the shards together. Its modules are internal."""
