"""Imported by the forkserver, so that a task starts at once. It computes nothing: threads do not survive a fork."""

import os

# OpenMP reads this as torch loads. By default its threads spin for milliseconds, which on a busy machine starves the
# very thread that they wait for.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

import torch._dynamo  # `torch.optim` and tracing import these on first use
import torch._inductor.config  # noqa: F401

from onnxfit.tasks import check_spec, devices, draw_model, inspect_model, predict, preview_dataset, read_dataset, train  # noqa: F401
