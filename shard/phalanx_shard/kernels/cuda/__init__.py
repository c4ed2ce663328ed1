"""Kernels for NVIDIA GPUs, in Triton. With TRITON_INTERPRET=1 they run on CPU tensors in float32 and float16.

Triton compiles a variant of a kernel for each set of constants (the arguments in capitals), for each argument that
is None, and by whether each integer is 1 and each integer or address is a multiple of 16. So every argument that
changes from step to step is named in `do_not_specialize`. Widths and row strides of activations belong to the model,
and knowing their alignment is what allows 16-byte loads.

Triton 3.9's interpreter cannot `&` a scalar condition with a vector of them, so such masks go through `tl.where`.
"""

from phalanx_shard.kernels.cuda import compile_cache

compile_cache.install()
