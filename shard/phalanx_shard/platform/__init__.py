"""The hardware that a rank runs on: its GPU or cores, and the kernel backend for them."""
