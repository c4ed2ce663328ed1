"""One tensor-parallel rank: weights, KV cache and sampling. Internal; the only package that imports torch."""
