"""The scheduler: what each step computes, and where in the KV cache. Lists and integers; no I/O."""
