"""A group's update in few kernels, with every number that changes between steps read on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onnxfit.training.optim.gradients import Gradients
from onnxfit.training.optim.groups import WeightGroup, laid_out_as
from onnxfit.training.optim.rules import AdamRule, SgdRule

_MOST_JOINED = 2**16  # numbers in a weight that takes longer to launch a kernel for than to update


class FusedUpdate:
    """The dense weights in one of torch's fused kernels."""

    def __init__(self, group: WeightGroup) -> None:
        self.group = group

    @staticmethod
    def suits(group: WeightGroup) -> bool:
        """The kernels take the rate in single precision, and SGD's first, undamped step as a flag on the host."""
        rule = group.rule
        has_kernel = isinstance(rule, AdamRule) or (isinstance(rule, SgdRule) and not rule.options.dampening)
        return has_kernel and not group.decays and all(each.dtype == torch.float32 for each in group.weights.values())

    def __call__(self, gradients: Gradients, rate: Tensor, factors: Sequence[Tensor], finite: Tensor | None) -> None:
        found = {name: gradients.pop(name) for name in self.group.weights if name in gradients}
        if dense := {name: each for name, each in found.items() if isinstance(each, Tensor)}:
            self._run_kernel(dense, rate.float(), None if finite is None else (~finite).float())
        for name in (name for name in found if name not in dense):
            _update_alone(self.group, name, found, factors, finite)

    def count(self, made: int) -> None:
        """It has counted them on the device."""

    def _run_kernel(self, gradients: dict[str, Tensor], rate: Tensor, skipped: Tensor | None) -> None:
        bundle = self.group.bundle(list(gradients))
        if bundle.counts:
            torch._foreach_add_(bundle.counts, 1)
        laid_out = list(map(laid_out_as, bundle.weights, gradients.values()))
        # Any step number will do, since only dampening reads it.
        self.group.rule.run_kernel(bundle._replace(gradients=laid_out, skipped=skipped), rate, step=1)


class JoinedUpdate:
    """Any rule, as its pure function. Small weights are joined into one vector, so that they share its kernels."""

    def __init__(self, group: WeightGroup) -> None:
        self.group = group

    def __call__(self, gradients: Gradients, rate: Tensor, factors: Sequence[Tensor], finite: Tensor | None) -> None:
        small: dict[torch.dtype, dict[str, Tensor]] = {}
        for name, weight in self.group.weights.items():
            if isinstance(gradient := gradients.get(name), Tensor) and weight.numel() <= _MOST_JOINED:
                small.setdefault(weight.dtype, {})[name] = gradient
            else:
                _update_alone(self.group, name, gradients, factors, finite)
        for each in small.values():
            self._update_together(each, factors, finite)

    def count(self, made: int) -> None:
        self.group.count_updates(made)

    def _update_together(self, gradients: dict[str, Tensor], factors: Sequence[Tensor], finite: Tensor | None) -> None:
        group = self.group
        bundle = group.bundle(list(gradients))
        weights, slots = bundle.weights, bundle.slots
        weight, state = _joined(weights), {slot: _joined(each) for slot, each in slots.items()}
        group.apply(weight, _joined(list(gradients.values())), state, factors, finite)
        for stored, new in zip([weights, *slots.values()], [weight, *state.values()], strict=True):
            parts = new.split([each.numel() for each in stored])
            torch._foreach_copy_(stored, [part.view(each.shape) for part, each in zip(parts, stored, strict=True)])


def update_for(group: WeightGroup) -> FusedUpdate | JoinedUpdate:
    return FusedUpdate(group) if FusedUpdate.suits(group) else JoinedUpdate(group)


def _update_alone(
    group: WeightGroup, name: str, gradients: Gradients, factors: Sequence[Tensor], finite: Tensor | None
) -> None:
    for rows in group.apply(group.weights[name].detach(), gradients.get(name), group.slots[name], factors, finite):
        rows.write()


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1) for each in tensors])
