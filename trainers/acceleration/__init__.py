"""Mixed precision, compilation, CUDA graphs and batched views for the training step."""
