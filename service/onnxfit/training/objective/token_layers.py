"""Finds the layers of a job's module that may leave out the padding, and checks that no loss notices."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.ir import Node
from onnxfit.planning.inputs.padding import (
    agree,
    has_labels_on_padding,
    masks_all_tokens,
    on_real_tokens,
    rows_with_padding,
)
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule, as_values
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.rounding import unrounded
from onnxfit.runtime.packing.passes import PackedPass
from onnxfit.runtime.packing.tokens import Tokens, real_lengths
from onnxfit.runtime.registry import is_random_in_inference
from onnxfit.runtime.values import CPU, on_device, to_numpy

FEWEST_WEIGHTS = 2**19  # a smaller model's step is mostly Python, of which packing needs more
_SOME_PADDING = 8  # positions, after the longer of the rows that are tried


@torch.no_grad()
@unrounded()
def token_layers(plan: Plan, module: OnnxModule) -> frozenset[Node]:
    """Return the stages that may run on packed tokens. There are none unless padding is seen to affect no loss.

    It runs two short rows with every stage packed that can be, and compares what the losses read with an ordinary pass.
    """
    examples, mask = plan.train, plan.train.binding.mask
    if mask is None or not _may_pack(plan, module):
        return frozenset()
    rows = rows_with_padding(mask, examples.dataset, multiple=1)
    if rows is None:
        return frozenset()
    flat, is_real = examples.take(rows), mask.real_tokens(examples.dataset, rows)
    if examples.padding:
        length = int(examples.padding.lengths(flat).max()) + _SOME_PADDING
        flat, is_real = examples.padding.cut(flat, length), is_real[:, :length]

    inputs = as_values(examples.batch(on_device(flat, CPU)).inputs)
    inputs |= BatchedModule(module, examples.binding).constants(len(rows))
    weights = _in_place_of_zeros(plan, module)
    trial = PackedPass(Tokens(real_lengths(is_real), is_real.shape[1]), allowed=None)
    try:
        padded, packed = module.eval()(inputs, weights), module(inputs, weights, packed=trial)
    except NodeFailed:  # if the model is at fault, the check against onnxruntime will say so
        return frozenset()
    for term in examples.terms:
        expected, found = (
            on_real_tokens(to_numpy(each[term.reading.name]), term, is_real) for each in (padded, packed)
        )
        if not agree(found, expected):
            return frozenset()
    return frozenset(trial.packed_stages)


def _may_pack(plan: Plan, module: OnnxModule) -> bool:
    """Whether the job is of a kind for which a trial on a few rows settles the question."""
    binding, terms = plan.train.binding, plan.train.terms
    weights = sum(math.prod(stored.shape) for stored in plan.program.stored.values())
    if module.options.device != CPU or weights < FEWEST_WEIGHTS or plan.is_solved:
        return False
    if not masks_all_tokens(binding) or binding.row_axes:
        return False
    # Batch statistics would count the padding. Trials may yet fix them, and all attempts must compute alike.
    nodes = list(plan.program.graph.walk())
    if any(node.op_type == "BatchNormalization" or is_random_in_inference(node) for node in nodes):
        return False
    # A graph that computes its own loss may have labels on the padding of other rows than those tried.
    if any(term.target is None and not term.views for term in terms):
        return False
    for part in filter(None, (plan.train, plan.validation, plan.preserved)):
        if part.padding:  # then its labels have been looked at
            continue
        if part.binding.mask is None or has_labels_on_padding(part.terms, part.binding.mask, part.dataset):
            return False
    return True


def _in_place_of_zeros(plan: Plan, module: OnnxModule) -> Mapping[str, Tensor]:
    """Give random numbers to the trained weights that are all zero, which would hide whatever comes before them."""
    random, replaced = np.random.default_rng(0), {}
    for name in plan.trained:
        weight = module.weights[name]
        if not weight.reshape(-1)[:1024].any() and not weight.any():
            replaced[name] = torch.from_numpy(np.asarray(random.normal(0, 0.1, weight.shape))).to(weight.dtype)
    return replaced
