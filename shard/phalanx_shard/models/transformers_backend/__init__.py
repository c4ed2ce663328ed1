"""Architectures with no file in `models`: transformers' own code, on our products and our paged attention."""
