"""The losses. Each is a sum over rows and a count to divide it by, so that batches of any size add up exactly."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.planning.classes.absent import count_of_classes, has_nothing_to_learn
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import widened
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.terms import LossTerm

Count = Tensor | int


class LossFunction:
    def __init__(self, term: LossTerm, device: torch.device, absent: tuple[int, ...] = ()) -> None:
        """The `absent` classes are left out, so that nothing pushes their scores down."""
        self.term, self.spec = term, term.spec
        self.has_nothing_to_learn = has_nothing_to_learn(term, absent)
        self.present: Tensor | None = None  # by class, if any is absent
        if absent:
            self.present = torch.tensor([each not in absent for each in range(count_of_classes(term))], device=device)
            self._present_classes = self.present.nonzero().flatten()
            self._places_among_present = self.present.cumsum(0) - 1
        weights = self.spec.class_weights
        self.class_weights = torch.tensor(weights, dtype=torch.float64, device=device) if weights else None
        options = RunOptions(device, widen_halves=True)
        self.graph = OnnxModule(term.graph.program, options=options) if term.graph else None

    def as_rows(self, output: Tensor, rows: int) -> Tensor:
        """The output with one entry for each row. Rows that only filled up a fixed batch are dropped."""
        output = widened(output)
        if self.term.row_shape is None:
            return self._shared_out(output, rows)
        output = output.reshape(-1, *self.term.row_shape)
        # A slice's gradient is a copy. An export leaves the number of rows open, so it always slices.
        return output if isinstance(rows, int) and output.shape[0] == rows else output[:rows]

    def logits(self, output: Tensor) -> Tensor:
        """Scores that softmax or sigmoid turns into the output's probabilities, with any class axis last."""
        holds, limits = self.term.holds, torch.finfo(output.dtype)
        if self.spec.kind != "binary_cross_entropy":
            output = output.clamp_min(limits.tiny).log() if holds == "probabilities" else output
        elif holds in ("probabilities", "log_probabilities"):
            output = torch.logit(output if holds == "probabilities" else output.exp(), limits.eps)
        return output if self.term.class_axis is None else output.movedim(self.term.class_axis + 1, -1)

    def value(self, output: Tensor, target: Tensor | None, weights: Tensor | None, count: Count) -> Tensor:
        """The total, reduced. The commonest case takes one kernel instead of three."""
        plain = self.spec.kind == "mse" and self.spec.reduction == "mean" and weights is None
        if plain and target is not None and isinstance(count, int) and count == output.numel():
            return F.mse_loss(output, target.to(output.dtype))
        return self.reduced(self.total(output, target, weights), count)

    def total(self, output: Tensor, target: Tensor | None, weights: Tensor | None) -> Tensor:
        """The sum over the batch. `output` comes from `as_rows`."""
        return _weighted_sum(self._elements(output, target), weights)

    def by_row(self, output: Tensor, target: Tensor | None, weights: Tensor | None) -> Tensor:
        """Each row's part of the total."""
        sums = self._elements(output, target).reshape(output.shape[0], -1).sum(1)
        return sums if weights is None else sums * weights.to(sums.dtype)

    def count(self, target: Tensor | None, weights: Tensor | None, rows: int) -> Count:
        """What a mean divides by: the elements or labels, each as much as it weighs. It needs no forward pass."""
        term = self.term
        if self.spec.reduction == "sum":
            return rows
        if term.class_axis is not None and not term.soft_labels:
            assert target is not None
            kept = (target != IGNORED).double()
            return _weighted_sum(
                kept if self.class_weights is None else kept * self.class_weights[target.clamp_min(0)], weights
            )
        if self.class_weights is not None and term.class_axis is None:
            assert target is not None
            return _weighted_sum(self._binary_weights(target.double()), weights)
        return (rows if weights is None else weights.sum()) * self._elements_per_row()

    def reduced(self, total: Tensor, count: Count) -> Tensor:
        if self.spec.reduction == "sum":
            return total
        return total / (torch.where(count > 0, count, 1).to(total.dtype) if isinstance(count, Tensor) else count)

    def _elements_per_row(self) -> int:
        shape = self.term.row_shape or ()
        if self.graph:
            return 1
        return math.prod(shape[:-1] if self.spec.kind == "cosine" else shape) // (self.term.class_count or 1)

    def _shared_out(self, loss: Tensor, rows: int) -> Tensor:
        """A whole batch's loss, as equal parts for its rows."""
        return (loss.sum() / rows if self.spec.reduction == "sum" else loss.mean()).expand(rows)

    def _elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        """The losses, with the rows along the first axis."""
        if target is None:
            return output
        if self.graph:
            return self._by_graph(output, target)
        if self.term.is_one_against_the_rest:
            return self._one_against_the_rest(self.logits(output), target)
        if self.term.class_axis is not None:
            return self._cross_entropy(self.logits(output), target)
        target = target.to(output.dtype)
        match self.spec.kind:
            case "mse":
                return F.mse_loss(output, target, reduction="none")
            case "mae":
                return (output - target).abs()
            case "huber":
                return F.huber_loss(output, target, reduction="none", delta=self.spec.delta or 1.0)
            case "poisson":
                return _poisson_deviance(output, target)
            case "cosine":
                return 1 - F.cosine_similarity(output, target, dim=-1)
        found = self._binary_cross_entropy(self.logits(output), target)
        return found if self.class_weights is None else found * self._binary_weights(target)

    def _binary_cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        smoothing = self.spec.label_smoothing
        smoothed = target * (1 - smoothing) + smoothing / 2 if smoothing else target
        found = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
        if self.present is None:
            return found
        return found * (0 if self.has_nothing_to_learn else self.present)

    def _one_against_the_rest(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For each label, the sum over the classes."""
        is_the_class = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        found = self._binary_cross_entropy(logits, is_the_class.to(logits.dtype)).sum(dim=-1) * (labels != IGNORED)
        return found if self.class_weights is None else found * self.class_weights.to(found.dtype)[labels.clamp_min(0)]

    def _binary_weights(self, target: Tensor) -> Tensor:
        assert self.class_weights is not None
        negative, positive = self.class_weights.to(target.dtype)
        return negative + (positive - negative) * target

    def _cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.term.soft_labels:
            assert self.term.class_axis is not None
            labels = target.movedim(self.term.class_axis + 1, -1).flatten(end_dim=-2).to(logits.dtype)
        else:
            labels = target.flatten()
        weights = None if self.class_weights is None else self.class_weights.to(logits.dtype)
        smoothing = self.spec.label_smoothing or 0.0
        scores = logits.flatten(end_dim=-2)
        if self.present is not None:
            scores, labels, weights = self._among_present(scores, labels, weights)
        found = F.cross_entropy(
            scores, labels, weights, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
        )
        return found.reshape(logits.shape[:-1])

    def _among_present(
        self, scores: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        present = self._present_classes
        if self.term.soft_labels:
            labels = labels.index_select(1, present)
        else:
            labels = torch.where(labels == IGNORED, labels, self._places_among_present[labels.clamp_min(0)])
        return scores.index_select(1, present), labels, None if weights is None else weights[present]

    def _by_graph(self, output: Tensor, target: Tensor) -> Tensor:
        graph, module = self.term.graph, self.graph
        assert graph is not None
        assert module is not None
        dtype = torch.float64 if graph.output_dtype.itemsize == 8 else torch.float32
        (loss,) = module({graph.output_input: output.to(dtype), graph.target_input: target}).values()
        if not graph.is_per_row:
            return self._shared_out(loss, output.shape[0])
        loss = loss.reshape(output.shape[0], -1)
        return loss.sum(1) if self.spec.reduction == "sum" else loss.mean(1)


def _poisson_deviance(mean: Tensor, counts: Tensor) -> Tensor:
    """As scikit-learn defines it. It is 0 where the mean is the count."""
    tiny = torch.finfo(mean.dtype).tiny
    return 2 * (counts * (counts.clamp_min(tiny).log() - mean.clamp_min(tiny).log()) + mean - counts)


def _weighted_sum(elements: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return elements.sum()
    return (elements.reshape(weights.shape[0], -1).sum(1) * weights.to(elements.dtype)).sum()
