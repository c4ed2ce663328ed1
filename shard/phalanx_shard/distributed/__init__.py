"""Tensor parallelism's process groups, and the rendezvous that forms them."""
