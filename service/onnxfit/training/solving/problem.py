"""What the solver minimises, for several runs at once. Each run has its own coordinates and its own share of each row.

Losses are summed over the rows, in units that do not depend on the target's: a classifier's as they are, and a
regression's over twice that of a constant guess. So a pull means the same for any model and any number of rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.data.lazy import Column
from onnxfit.graph.ir import Program
from onnxfit.graph.outputs.activation import activation_of, unzipped
from onnxfit.graph.outputs.decomposed_activations import normalised
from onnxfit.losses.base import LossFunction
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.random_streams import Stream, generator
from onnxfit.runtime.values import from_numpy
from onnxfit.spec import Preserve
from onnxfit.system import liveness
from onnxfit.system.liveness import Stopped
from onnxfit.targets.terms import LossTerm
from onnxfit.torch_internals.eager import carry_back
from onnxfit.training.objective.objective import total
from onnxfit.training.solving.model import RunTensors, SolverModel
from onnxfit.training.solving.rows import FeatureRows, RowChunk

_ROWS_FOR_THE_SCALE = 2**14
_PROBES = 16  # of a sensitivity, which is then known to about a third
# Cross-entropy does not see the sum of such sigmoids, and would let them all sink until the file divides 0 by 0.
_SUM_OF_SIGMOIDS = 0.05
_KINK = 1e-4  # of a tensor's size: `l1` is a parabola that near to 0, since L-BFGS needs a slope that is smooth


@dataclass(frozen=True)
class WeightedRows:
    """Rows, with the weight that each run gives each of them."""

    rows: FeatureRows
    shares: Tensor  # [rows, runs]

    def sample(self, most: int, seed: int) -> "WeightedRows":
        """Return at most this many of the rows, chosen at random."""
        if len(self.rows) <= most:
            return self
        places = np.sort(generator(seed, Stream.SOLVER_SAMPLE).choice(len(self.rows), most, replace=False))
        return WeightedRows(self.rows.only(places), self.shares[places])


class PassResult(NamedTuple):
    """The result of one pass over the rows. Each tensor has a first axis for the runs."""

    value: Tensor  # of all that is minimised, but for the pull
    gradient: Tensor
    curves: dict[str, Tensor]  # the mean losses and the penalties, in the job's own units


class SolverProblem:
    """Computes the objective and its gradient for any coordinates, chunk by chunk."""

    def __init__(self, model: SolverModel, rows: FeatureRows, should_stop: Callable[[], bool]) -> None:
        """`rows` are all that train, and give the losses their units."""
        self.model, self._should_stop = model, should_stop
        self._spec, self._losses = model.plan.spec, model.tail.losses
        self._preserve = self._spec.preserve or Preserve()
        self._factors = torch.tensor([*(loss.spec.weight for loss in self._losses), 1], dtype=torch.float64)
        weights = None if rows.weights is None else from_numpy(rows.weights)
        self._per_row: list[float] = []  # for each loss, the factor on `by_row` that makes its mean the job's loss
        self._spreads: list[float] = []
        self.unit = 0.0  # what the summed losses are divided by
        for loss, targets in zip(self._losses, rows.targets, strict=True):
            target = from_numpy(targets) if isinstance(targets, np.ndarray) else None  # a regression counts rows
            if loss.spec.reduction == "sum":
                self._per_row.append(min(self._spec.batch_size, len(rows)))
            else:
                self._per_row.append(len(rows) / (float(loss.count(target, weights, len(rows))) or 1))
            spread, of_a_guess = _constant_guess(loss, targets, weights)
            self._spreads.append(spread)
            if of_a_guess:
                self.unit += loss.spec.weight * (2 * of_a_guess * self._per_row[-1])
            else:
                self.unit += loss.spec.weight
        program, terms = model.plan.model.program, model.plan.train.terms
        self._normalising = [at for at, term in enumerate(terms) if _normalises_sigmoids(program, term)]

    def measure(self, runs: WeightedRows, coordinates: Tensor) -> PassResult:
        """Take one pass over the rows, for the objective and its gradient."""
        coordinates = coordinates.detach().requires_grad_()
        tensors = self.model.tensors(coordinates)
        leaves = tensors.detached()
        factors = self._factors  # of each loss, and of the pull towards the starting outputs
        sums = factors.new_zeros(len(factors), len(coordinates))
        for chunk in self._chunks(runs.rows, len(coordinates)):
            by_row = self._by_row(runs.rows, chunk, leaves) * runs.shares[chunk.span]
            totals = by_row.sum(1, dtype=torch.float64)
            (factors[: len(totals)] @ totals / self.unit).sum().backward()
            sums[: len(totals)] += totals.detach()

        counts = runs.shares.sum(0, dtype=torch.float64)
        penalties = self._penalties(coordinates)
        penalty = sum(penalties.values(), counts.new_zeros(len(counts))) * counts / self.unit

        # Carry the gradients that the chunks left on the leaves back to the coordinates.
        outputs, output_gradients = [], []
        for tensor, leaf in zip(tensors.flat(), leaves.flat(), strict=True):
            if leaf.grad is not None and tensor.requires_grad:
                outputs.append(tensor)
                output_gradients.append(leaf.grad)
        if penalties:
            outputs.append(penalty)
            output_gradients.append(torch.ones_like(penalty))
        gradient = carry_back(outputs, output_gradients, coordinates)

        means = sums / counts.clamp(min=1e-30)
        curves = {f"train/loss/{loss.term.name}": mean for loss, mean in zip(self._losses, means, strict=False)}
        curves["train/loss"] = factors[:-1] @ means[:-1]
        if self.model.anchor.holds_outputs:
            curves["train/penalty/outputs"] = means[-1]
        curves |= {f"train/penalty/{name}": each.detach() for name, each in penalties.items()}
        return PassResult(factors @ sums / self.unit + penalty.detach(), gradient, curves)

    @torch.no_grad()
    def row_losses(self, rows: FeatureRows, coordinates: Tensor) -> Tensor:
        """Return the losses as [rows, runs], in the job's own units, with any pull towards the starting outputs."""
        tensors, by_chunk = self.model.tensors(coordinates), []
        for chunk in self._chunks(rows, len(coordinates)):
            by_row = self._by_row(rows, chunk, tensors).double()
            by_chunk.append(torch.tensordot(self._factors[: len(by_row)], by_row, dims=1))
        return torch.cat(by_chunk)

    def sensitivity(self, rows: FeatureRows) -> Tensor:
        """Estimate the mean square of the outputs' derivative by each coordinate, in logits or the target's spreads.

        The gradient of a sum of outputs with random signs has that as its expected square.
        """
        random = torch.Generator().manual_seed(0)
        squares = self.model.origin(1)[0]
        for start in range(0, _PROBES, self.model.most_runs):
            coordinates = self.model.origin(min(self.model.most_runs, _PROBES - start)).requires_grad_()
            tensors = self.model.tensors(coordinates)
            for chunk in self._chunks(rows, len(coordinates)):
                outputs = zip(self._losses, self.model.outputs(rows, chunk, tensors), self._spreads, strict=True)
                for loss, output, spread in outputs:
                    scaled = _in_own_units(loss, output, spread)
                    ((scaled * _signs(scaled, random)).sum() / scaled[0].numel() ** 0.5).backward(retain_graph=True)
            assert coordinates.grad is not None
            squares += coordinates.grad.nan_to_num(0, 0, 0).square().sum(0)
        return squares / (_PROBES * len(rows))

    def curvature_of_penalties(self) -> Tensor:
        """Estimate the curvature that the penalties add for each coordinate and row.

        Penalties are on the stored weights, so they depend on the data's units.
        """
        coordinates = self.model.origin(min(self.model.most_runs, _PROBES)).requires_grad_()
        strength = self._spec.penalty.l2 + self._preserve.weights
        if not strength:
            return self.model.origin(1)[0]
        random = torch.Generator().manual_seed(0)
        weights = self.model.weights(coordinates).values()
        total([(each * _signs(each, random)).sum() for each in weights]).backward()
        assert coordinates.grad is not None
        return coordinates.grad.square().mean(0) * (2 * strength / self.unit)

    def _chunks(self, rows: FeatureRows, runs: int) -> Iterator[RowChunk]:
        for chunk in rows.chunks(self.model.rows_at_once(runs)):
            if self._should_stop():
                raise Stopped
            liveness.tick()
            yield chunk

    def _by_row(self, rows: FeatureRows, chunk: RowChunk, tensors: RunTensors) -> Tensor:
        """Compute a chunk's losses as [losses, rows, runs]. After the losses comes any pull towards the starting
        outputs.
        """
        runs, anchor = tensors.runs, self.model.anchor
        outputs = self.model.outputs(rows, chunk, tensors)
        targets = [None if each is None else each.repeat_interleave(runs, dim=0) for each in chunk.targets]
        weights = None if chunk.weights is None else chunk.weights.repeat_interleave(runs)
        parts = zip(self._losses, outputs, targets, self._per_row, strict=True)
        losses = [loss.by_row(output, target, weights) * per_row for loss, output, target, per_row in parts]
        for index in self._normalising:
            losses[index] = losses[index] + _SUM_OF_SIGMOIDS * outputs[index].logsumexp(1).square()
        if anchor.holds_outputs:
            at_start = [each.repeat_interleave(runs, dim=0) for each in self.model.outputs_at_start(rows, chunk)]
            losses.append(total(list(map(anchor.pull_on_output, self._losses, outputs, at_start, targets))))
        return torch.stack(losses).view(len(losses), -1, runs)

    def _penalties(self, coordinates: Tensor) -> dict[str, Tensor]:
        """Compute the spec's penalties for each run. They are on the weights as the file stores them."""
        penalty, start = self._spec.penalty, self.model.start
        sizes: dict[str, tuple[float, Callable[[Tensor, Tensor], Tensor]]] = {
            "l1": (penalty.l1, _smooth_size),
            "l2": (penalty.l2, lambda weight, _: weight.square()),
            "weights": (self._preserve.weights, lambda weight, old: (weight - old).square()),
        }
        sizes = {name: each for name, each in sizes.items() if each[0]}
        if not sizes:
            return {}
        weights = self.model.weights(coordinates)
        penalties = {}
        for kind, (factor, size) in sizes.items():
            by_weight = [size(each, start[name]).reshape(len(each), -1).sum(1) for name, each in weights.items()]
            penalties[kind] = factor * total(by_weight)
        return penalties


def _normalises_sigmoids(program: Program, term: LossTerm) -> bool:
    """Whether the loss reads the logarithms of sigmoids, one for each class, that the model divides by their sum."""
    if term.holds != "log_probabilities" or not term.labels_rows or term.class_axis is None:
        return False
    parts = normalised(program, program.origin(unzipped(program, term.reading.output), ("Identity", "Cast")))
    return parts is not None and activation_of(program, parts) == "sigmoid"


def _in_own_units(loss: LossFunction, output: Tensor, spread: float) -> Tensor:
    """Express an output in logits for a classifier, and in the target's spreads otherwise."""
    if isinstance(loss, ClassificationLoss):
        return loss.logits(output)
    return output / spread


def _signs(like: Tensor, random: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=random) * 2 - 1


def _smooth_size(weight: Tensor, old: Tensor) -> Tensor:
    """Return the absolute value, rounded off near 0."""
    kink = _KINK * float(old.abs().mean() or 1)
    return (weight.square() + kink**2).sqrt() - kink


def _constant_guess(loss: LossFunction, targets: Column | None, weights: Tensor | None) -> tuple[float, float]:
    """Return a regression target's spread, and a row's loss under the target's mean. Other losses give 1 and 0."""
    if targets is None or not loss.term.is_regression:
        return 1.0, 0.0
    every = -(-len(targets) // _ROWS_FOR_THE_SCALE)
    target = from_numpy(np.array(targets[::every], np.float64))
    if weights is not None:
        weights = weights[::every]
    mean = target.mean(0).expand_as(target)
    if not (target != mean).any():  # then only its size can give it a unit
        mean = target + target.abs().clamp(min=1e-6)
    return float((target - mean).square().mean().sqrt()), float(loss.by_row(mean, target, weights).mean())
