"""Records a function on some numbers, and plays it on others."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from onnxfit.runtime.tape.instructions import TorchCall
from onnxfit.runtime.tape.player import BoundTape, Ports, Tape, stages_of


def play(tape, arguments, steps=1, before_step=None):
    """Play a tape whose steps take no batch."""
    bound = BoundTape(tape, arguments, Ports([], torch.zeros(1), torch.zeros(1)))
    bound.play([], np.zeros((steps, 1)), np.zeros(steps, np.float32), before_step)


def played(player, function, tensors, recorded_on=None):
    """Return the tape's results for `tensors`, and the names of the operators that it left to torch.

    Unless told otherwise, it is recorded with other numbers in place of the floats, so that none of them can stick.
    """
    recorded_on = recorded_on or [scrambled(each) for each in tensors]
    results = [torch.zeros_like(each.detach()) for each in tree_leaves(function(*map(twin, tensors)))]

    def into_results():
        for result, computed in zip(results, tree_leaves(function(*recorded_on)), strict=True):
            result.copy_(computed.detach())

    stages = stages_of(into_results, [*recorded_on, *results])
    play(Tape(player, stages), [*tensors, *results])
    return results, {str(stage.operator).split(".")[1] for stage in stages if isinstance(stage, TorchCall)}


def assert_plays_as_torch(player, function, *tensors, rtol=1e-5, atol=1e-5):
    """Compare the results, and what is left in the arguments. Returns the operators that were left to torch."""
    copies = [twin(each) for each in tensors]
    wanted = [each.detach() for each in tree_leaves(function(*copies))]
    tensors = [twin(each) for each in tensors]
    results, left = played(player, function, tensors)
    torch.testing.assert_close([results, tensors], [wanted, copies], rtol=rtol, atol=atol, equal_nan=True)
    return left


def twin(tensor):
    """A copy that lies in its memory in the same way."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def scrambled(tensor):
    copy = twin(tensor)
    if copy.is_floating_point():
        tensor.new_empty(0).set_(copy.untyped_storage()).uniform_(0.25, 0.75)
    return copy


def with_gradients(function):
    """Add the gradients of all floats to a function's results, for an uneven gradient from above."""

    def both(*tensors):
        inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
        results = tree_leaves(function(*inputs))
        smooth = [each for each in results if each.requires_grad]
        if not smooth:
            return results
        total = sum(
            (each * (torch.arange(each.numel()) / each.numel() - 0.3).view(each.shape)).sum() for each in smooth
        )
        gradients = torch.autograd.grad(total, [each for each in inputs if each.requires_grad], allow_unused=True)
        return [*results, *(each for each in gradients if each is not None)]

    return both


def laid_out_anyhow(random, tensor):
    """The same numbers, with their axes in any order in memory, and perhaps with gaps and NaN between them."""
    order = random.permutation(tensor.ndim).tolist()
    gaps = random.choice([1, 1, 1, 2], tensor.ndim).tolist()
    margin = int(random.integers(2))
    shape = [tensor.shape[axis] * gap + margin for axis, gap in zip(order, gaps, strict=True)]
    whole = torch.full(shape, torch.nan if tensor.is_floating_point() else 1, dtype=tensor.dtype)
    part = whole[tuple(slice(margin, None, gap) for gap in gaps)]
    return part.permute([order.index(axis) for axis in range(tensor.ndim)]).copy_(tensor)
