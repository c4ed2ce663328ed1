"""From logits to tokens, on rank 0. All of it is a function of a sequence's ids and settings."""
