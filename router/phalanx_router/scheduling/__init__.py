"""Deciding what each step computes, and where in the cache. Lists and integers; no I/O."""
