"""Speculative decoding: proposing draft tokens for a step to verify."""
