"""Has torch add up in a fixed order. The compiler's process needs this too, and imports little."""

import torch


def use_deterministic_kernels(wanted: bool) -> None:
    """Where torch has none, it only warns. New tensors are not filled, which would slow every step."""
    torch.use_deterministic_algorithms(wanted, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
