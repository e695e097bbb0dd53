"""Imports the slow private modules that public calls, such as `torch.use_deterministic_algorithms`, load on first use.

The forkserver imports this once, so that no task has to wait for them.
"""

import torch._dynamo
import torch._inductor.config  # noqa: F401
