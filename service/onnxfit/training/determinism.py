"""Makes torch's results repeatable. It is a module of its own, so that the compiler's process imports little."""

import torch


def use_deterministic_kernels(wanted: bool) -> None:
    """Have torch use kernels that add up in a fixed order. Where it has none, it only warns.

    That mode would also fill every new tensor, which slows each step, so the filling is turned off.
    """
    # `use_deterministic_algorithms` does the same, but takes over a second to import Inductor and set an option there.
    torch.set_deterministic_debug_mode("warn" if wanted else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
