"""A language model's replicas: the client of their shards, liveness checks, routing and failover."""
