"""The layers that model files put together. Each takes its own slice of the weights and runs its own collectives."""
