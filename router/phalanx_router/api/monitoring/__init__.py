"""Health probes, metrics and the playground."""
