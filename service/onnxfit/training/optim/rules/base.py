"""What every update rule provides.

A rule needs only `update`, a pure function, which serves eager, compiled and exported steps alike. It may add the
kernel behind `torch.optim`'s class, which is faster in an eager step, but cannot be fused into a compiled one and
refuses sparse gradients. The two share their state, and tests hold both equal to `torch.optim`. Its classes are not
used, as their bookkeeping takes longer than a small model's whole update.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from onnxfit.spec.optimizers import Optimizer

Options = TypeVar("Options", bound=Optimizer)
Slots = dict[str, Tensor]  # the optimizer's state for one weight, by name
RULES_BY_KIND: dict[str, type["UpdateRule[Any]"]] = {}


class KernelArguments(NamedTuple):
    """Weights of one dtype for a kernel to update together. Each gradient and slot has its weight's memory layout."""

    weights: list[Tensor]
    gradients: list[Tensor]
    slots: dict[str, list[Tensor]]
    counts: list[Tensor]  # of each weight's updates, including this one if the kernel is fused
    skipped: Tensor | None = None  # for a capturable kernel: 1 if it is to change nothing, as after an overflow


class UpdateRule(ABC, Generic[Options]):
    """How one kind of optimizer moves a weight. It holds the spec's options, and no tensors."""

    # Whether each number's update depends on no other number of its weight, as a norm would. Only then can small
    # weights be joined into one vector on a GPU, and a table be updated row by row.
    is_elementwise: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self.options = options

    def slots(self) -> dict[str, float]:
        """The state for each weight, under torch's names, with starting values. Each slot has the weight's shape."""
        return {}

    def factors(self, rate: Any, step: Any) -> list[Any]:
        """The numbers that change from step to step, which `update` receives as tensors.

        `rate` and `step` (from 1) may be NumPy numbers, arrays or tensors, so use only arithmetic that all share.
        """
        return [rate]

    @abstractmethod
    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, factors: Sequence[Tensor]) -> tuple[Tensor, Slots]:
        """Compute the new weight and the new slots.

        This must change no argument, and must not read a tensor's value in Python, or the step cannot be compiled.
        """

    def for_rows(self) -> "UpdateRule[Options]":
        """The rule for the touched rows of a sparse table."""
        return self

    def relative_rate(self, gradient_size: Callable[[], float]) -> float:
        """A good learning rate, as a multiple of a good one for Adam. The search for `auto` starts there.

        `gradient_size()` measures the root mean square of the gradients, which costs a forward and a backward pass.
        """
        return 1.0

    def with_weight_decay(self, gradient: Tensor, weight: Tensor) -> Tensor:
        """The gradient plus the spec's `weight_decay` times the weight, as most of `torch.optim` applies it."""
        if not self.options.weight_decay:
            return gradient
        return gradient + self.options.weight_decay * weight

    # The rest is for rules that have a kernel.

    counts_steps: ClassVar[bool] = True  # whether the kernel keeps a `step` beside the slots

    def has_kernel(self) -> bool:
        """Whether `run_kernel` can make the update with these options."""
        return False

    def is_fused(self, device: torch.device) -> bool:
        """Whether the kernel is a fused one, which reads step counts that the caller keeps on the weights' device.

        Any other kernel increments the counts itself, on the host.
        """
        return False

    def is_capturable(self) -> bool:
        """Whether a CUDA graph can hold the kernel: it takes the rate as a tensor, obeys `skipped`, ignores `step`."""
        return False

    def run_kernel(self, tensors: KernelArguments, rate: Any, step: int) -> None:
        """Update the weights and their slots in place."""
        raise NotImplementedError


Rule = TypeVar("Rule", bound=type[UpdateRule[Any]])


def update_rule(kind: str) -> Callable[[Rule], Rule]:
    """Register a class as the rule for the spec's optimizer of this `kind`."""

    def register(rule: Rule) -> Rule:
        RULES_BY_KIND[kind] = rule
        return rule

    return register
