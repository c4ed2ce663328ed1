"""One package per protocol, each with a descriptor that `serving.protocols` lists. None imports another."""
