"""One training step, and the batches that it takes."""
