"""Imported once by the forkserver, so that a task starts at once. It computes nothing: threads do not survive a fork."""

import torch._dynamo  # `torch.optim` and tracing import these on first use
import torch._inductor.config  # noqa: F401

from onnxfit.tasks import check_spec, devices, inspect_model, read_dataset, train  # noqa: F401
