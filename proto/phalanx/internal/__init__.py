"""The internal protocols between the launcher, the router and the shards. They may change in any release."""
