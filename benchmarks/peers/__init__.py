"""onnxfit against a hand-written torch loop, `torch.compile`, JAX and onnxruntime-training."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # a peer imports onnxruntime without onnxfit, which would set this
