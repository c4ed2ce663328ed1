"""Before serving, tuned code is compared with plain code on the actual device and the model's shapes."""
