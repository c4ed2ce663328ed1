"""The chips that the Triton kernels must compile for, by compute capability."""

# What one program may have on an A100, an L4, an H100, a B200 and an RTX 5090.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
