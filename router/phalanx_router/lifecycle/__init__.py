"""What every served model shares, whatever its task: registry, state, supervision and request bookkeeping."""
