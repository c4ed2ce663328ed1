"""The Transformers backend: runs other architectures by transformers' code, on our GEMMs and paged attention."""
