"""Products with quantized weights. LLVM code is written for each layout and processor, and the kernels call it."""
