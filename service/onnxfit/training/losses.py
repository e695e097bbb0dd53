"""The losses. Each is a sum over a batch and a count to divide it by, so that batches of any size add up exactly."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.planning.labels import IGNORED
from onnxfit.planning.terms import Term
from onnxfit.runtime.values import widened


def as_rows(term: Term, output: Tensor, rows: int) -> Tensor:
    """The output with one entry for each row. Rows that only filled up a fixed batch are dropped."""
    output = widened(output)
    if term.row_shape is None:
        return (output.sum() / rows if term.spec.reduction == "sum" else output.mean()).expand(rows)
    return output.reshape(-1, *term.row_shape)[:rows]


def logits_of(term: Term, output: Tensor) -> Tensor:
    """Scores that softmax or sigmoid turns into the output's probabilities, with any class axis last."""
    limits = torch.finfo(output.dtype)
    if term.class_axis is not None:
        scores = output.clamp_min(limits.tiny).log() if term.holds == "probabilities" else output
        return scores.movedim(term.class_axis + 1, -1)
    if term.holds in ("probabilities", "log_probabilities"):
        return torch.logit(output if term.holds == "probabilities" else output.exp(), limits.eps)
    return output


def total(term: Term, output: Tensor, target: Tensor | None) -> Tensor:
    """The sum over the batch. `output` comes from `as_rows`."""
    return _elements(term, output, target).sum()


def count(term: Term, target: Tensor | None, rows: int) -> Tensor | int:
    """How many elements, or labels that are not ignored, the sum is over."""
    if term.class_axis is not None and not term.soft_labels:
        assert target is not None
        return (target != IGNORED).sum()
    return rows * math.prod(term.row_shape or ()) // (term.class_count or 1)


def reduced(term: Term, summed: Tensor, counted: Tensor | int, rows: int) -> tuple[Tensor, Tensor | int]:
    """A batch's loss, and how much that batch counts in a mean over batches."""
    if term.spec.reduction == "sum":
        return summed, rows
    return summed / (counted if isinstance(counted, int) else torch.where(counted > 0, counted, 1)), counted


def _elements(term: Term, output: Tensor, target: Tensor | None) -> Tensor:
    if target is None:
        return output
    if term.spec.kind == "mse":
        return F.mse_loss(output, target.to(output.dtype), reduction="none")
    logits = logits_of(term, output)
    if term.class_axis is None:
        return F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), reduction="none")
    if term.soft_labels:
        labels = target.movedim(term.class_axis + 1, -1).flatten(end_dim=-2).to(logits.dtype)
    else:
        labels = target.flatten()
    found = F.cross_entropy(logits.flatten(end_dim=-2), labels, ignore_index=IGNORED, reduction="none")
    return found.reshape(logits.shape[:-1])
