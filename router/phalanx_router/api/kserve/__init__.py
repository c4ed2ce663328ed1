"""The KServe v2 inference protocol, with the extensions of NVIDIA's Triton server."""
