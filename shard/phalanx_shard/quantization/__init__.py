"""Quantized weights: the layouts that kernels know, and the formats and roundings that convert to them."""
