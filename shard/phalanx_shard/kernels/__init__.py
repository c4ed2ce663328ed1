"""The kernels: an interface of a few fused operations, with reference, CPU and CUDA backends."""
