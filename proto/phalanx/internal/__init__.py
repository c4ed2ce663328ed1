"""What the launcher, the router and the shards agree on. Internal: it may change in any release."""
