"""Images on a shard: vision towers, the features that they give, and their place in a step."""
