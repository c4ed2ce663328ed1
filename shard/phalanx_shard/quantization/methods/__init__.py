"""Reads each method's `quantization_config`. Imports no torch, so the launcher can refuse one before downloading."""
