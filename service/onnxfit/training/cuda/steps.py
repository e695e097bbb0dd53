"""Steps that never wait for the device, so that they can be captured."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.torch_internals.kernels import foreach_copy
from onnxfit.training.cuda.updates import update_for
from onnxfit.training.optim.gradients import Gradients
from onnxfit.training.step.step import Step


class DeviceStep(Protocol):
    """A step that a `GraphRunner` can capture."""

    def factors(self, rates: Array) -> Tensor:
        """Compute the optimizers' factors for the next steps, one row each, from their rates by group."""

    def place_constants(self, batch: list[Any]) -> None:
        """Bring to the device the constants that follow from this batch's shape. The state stays as it is."""

    def take(self, batch: list[Any], factors: Tensor) -> Tensor:
        """Take one step, and return its measures."""

    def count(self, made: int) -> None:
        """Do the host's part of these steps, which a replay leaves out."""

    def undo(self) -> bool:
        """Put the state back after `take` has failed. Returns whether that was possible."""


class AutogradStep:
    """The uncompiled step on a GPU.

    It serves both captured and uncaptured steps, so the moment of capture has no bearing on the result.
    """

    def __init__(self, plan: Plan, step: Step) -> None:
        self.step = step
        self._updates = [update_for(group) for group in step.groups]
        trained = set(plan.trained)
        statistics = [step.module.weights[name] for name in plan.changing if name not in trained]
        # The tensors that a step changes before its update, and which `undo` therefore restores.
        self._changed_early = statistics if step.loss_scale is None else [*statistics, step.loss_scale]
        self._before = [each.clone() for each in self._changed_early]
        self._can_undo = False

    def factors(self, rates: Array) -> Tensor:
        """Each row starts with the rates themselves, which the fused kernels take."""
        on_device = torch.tensor(rates, dtype=torch.float64).to(self.step.device)
        return torch.cat([on_device, self.step.factors(rates)], 1)

    def place_constants(self, batch: list[Any]) -> None:
        self._gradients(batch)
        self.undo()

    def take(self, batch: list[Any], factors: Tensor) -> Tensor:
        step = self.step
        gradients, finite, measures = self._gradients(batch)
        self._can_undo = False
        rates, *by_group = factors.split([len(step.groups), *(group.factor_count for group in step.groups)])
        for update, rate, group_factors in zip(self._updates, rates.unbind(), by_group, strict=True):
            update(gradients, rate, group_factors.unbind(), finite)
        return measures

    def count(self, made: int) -> None:
        self.step.updates += made
        for update in self._updates:
            update.count(made)

    def undo(self) -> bool:
        if self._can_undo:
            _copy(self._changed_early, self._before)
        return self._can_undo

    def _gradients(self, batch: list[Any]) -> tuple[Gradients, Tensor | None, Tensor]:
        """Run the forward and the backward pass, which are all of a step that `undo` can take back."""
        step, network = self.step, self.step.objective.network
        _copy(self._before, self._changed_early)
        self._can_undo = True
        # Autograd ties a leaf to the stream on which it was first used, so each step has its own.
        leaves = {name: step.module.weights[name].detach().requires_grad_() for name in step.dense}
        one_by_one = network.one_by_one
        try:
            return step.gradients(batch, step.module.weights | leaves, step.loss_scale)
        except Exception:
            network.one_by_one = one_by_one  # a pass that is cut short may have taken that for a limit of vmap
            raise


class TritonStep:
    """The compiled step on a GPU."""

    def __init__(self, step: Step, take: Callable[[list[Any], Tensor], Tensor]) -> None:
        self.step, self._take = step, take

    def factors(self, rates: Array) -> Tensor:
        return self.step.factors(rates)

    def place_constants(self, batch: list[Any]) -> None:
        """Do nothing: the constants are among its arguments, and have been on the device since the trace."""

    def take(self, batch: list[Any], factors: Tensor) -> Tensor:
        return self._take(batch, factors)

    def count(self, made: int) -> None:
        self.step.count_updates(made)

    def undo(self) -> bool:
        """It cannot undo, as the compiler may update one weight before it has the gradient of another."""
        return False


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        foreach_copy(targets, sources)
