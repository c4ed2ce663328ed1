"""Versioned tensor models from a repository, each version in a worker process behind a batcher."""
