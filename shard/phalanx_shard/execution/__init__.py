"""Running steps: the model runner, its batches, CUDA graphs and warm-up."""
