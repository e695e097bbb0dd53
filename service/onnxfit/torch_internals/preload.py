"""Imports torch's compiler, which takes over a second. Only some tasks need it, such as those that trace a step.

The forkserver of a lasting service imports this once, so that none of them has to wait for it.
"""

import torch._dynamo
import torch._inductor.config  # noqa: F401
