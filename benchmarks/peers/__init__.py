"""onnxfit against a hand-written torch loop, `torch.compile`, JAX and onnxruntime-training."""
