"""Sampling, on rank 0: logits processors, then a token. All of it is a function of a sequence's ids and settings."""
