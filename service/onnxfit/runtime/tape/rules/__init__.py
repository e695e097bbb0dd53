"""How to compute torch's operators with the tape's kernels.

A rule takes the operator's arguments, with a `Value` for each tensor. It returns the operator's results: values,
numbers to fill them with, or None for one that needs no content. `require` leaves an unknown form to torch.
"""

from onnxfit.runtime.tape.rules import activations, arithmetic, indexing, layers, layout, losses  # noqa: F401
from onnxfit.runtime.tape.rules.registry import rule_for

__all__ = ["rule_for"]
