"""The start-up self-check: compares tuned code with reference code, on the actual device and the model's shapes."""
