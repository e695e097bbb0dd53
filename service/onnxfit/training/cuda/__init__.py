"""Training on a GPU: steps replayed as CUDA graphs, rows kept on the device, and its memory and precision."""
