"""A language model's requests, from admission control through the continuous batching loop to output text."""
