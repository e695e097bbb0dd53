"""Minimises a problem with `torch.optim.LBFGS`, preconditioned so that its curvature is about the same every way."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from onnxfit.planning.length import PASSES_IN_AN_EPOCH
from onnxfit.torch_internals.eager import LBFGS
from onnxfit.training.solving.problem import PassResult, SolverProblem, WeightedRows

_MOST_FOR_WHOLE_CURVATURE = 256  # coordinates. With more, only the stiffest directions are found.
# The more a pass costs, the more directions of the curvature are worth probing.
_FEWEST_DIRECTIONS, _MOST_DIRECTIONS, _ROWS_FOR_A_DIRECTION = 16, 64, 1000
_WORK_OF_A_PROBE, _FEWEST_ROWS_PROBED, _SHARE_PROBED = 1e6, 1024, 1 / 64  # nanoseconds for one direction
_WORTH_PROBING = 4  # times as many rows as a probe takes. With fewer, more passes are the cheaper way.
_PROBE_STEP = 0.02  # of the outputs, in their own units, to see how the gradient changes
_FLATTEST = 1e-6  # of the largest curvature. Below that, single precision shows only rounding.
# No loss sees a shift of all classes' scores, so only this keeps them from wandering off and losing their digits.
_LOOSEST = 1e-3
_REMEMBERED_NUMBERS, _MOST_REMEMBERED = 2**25, 8  # limits on the history of L-BFGS, in elements and in steps
_PASSES_TO_STALL = 4
_SMALL_STEP = 0.01  # a share of the tolerance
_SETTLED = 0.01  # an epoch that gains a larger share of the objective may have been misled by its curvature


class Prior:
    """The quadratic penalty that holds each coordinate near 0, and so near the starting weights.

    At a pull of 1, the changes that it allows would together move the outputs by about one of their units: a logit,
    or the target's spread. The factor on the old scores is held as loosely as that whatever the pull.
    """

    def __init__(self, problem: SolverProblem, runs: WeightedRows) -> None:
        model = problem.model
        probed = probed_rows(problem, runs).rows
        self.sensitivity = problem.sensitivity(probed.typical())
        if len(probed) < len(runs.rows) and self.sensitivity.any():  # a leaf that the sample missed still has rows
            seen = self.sensitivity[self.sensitivity > 0]
            self.sensitivity.clamp_(min=float(seen.kthvalue(1 + len(seen) // 20).values))
        self.curvature = self.sensitivity + problem.curvature_of_penalties()  # roughly, for one row
        per_pull, fixed = [], []
        for part, own in zip(model.parts, self.sensitivity.split([sum(p.sizes) for p in model.parts]), strict=True):
            pulled, factors, free, loose = own.split(list(part.sizes))
            strength = float(pulled.sum()) * len(model.parts) or 1
            per_pull += [torch.full_like(pulled, strength), 0 * own[len(pulled) :]]
            fixed += [0 * pulled, factors.clamp(max=1), 0 * free, torch.ones_like(loose)]
        self._per_pull, self._fixed = torch.cat(per_pull), torch.cat(fixed)
        if all(term.classifies for term in model.plan.train.terms):
            self._fixed += _LOOSEST * self.sensitivity

    def stiffness(self, pull: float) -> Tensor:
        """Return each coordinate's coefficient in the penalty, at this `pull`."""
        return pull * self._per_pull + self._fixed


@dataclass(frozen=True)
class Preconditioner:
    """The inverse square root of the curvature: by coordinate, and then along the stiffest directions."""

    scales: Tensor
    directions: Tensor  # [coordinates, directions]
    stretches: Tensor  # along each direction, less `rest`
    rest: float

    @property
    def is_whole(self) -> bool:
        """Whether the directions span all coordinates."""
        return not self.rest

    def step(self, whitened: Tensor) -> Tensor:
        """Turn a step in whitened coordinates into one in the problem's own."""
        return self._stretched(whitened) * self.scales

    def gradient(self, gradient: Tensor) -> Tensor:
        """Turn a gradient in the problem's coordinates into one in whitened coordinates."""
        return self._stretched(gradient * self.scales)

    def _stretched(self, vectors: Tensor) -> Tensor:
        if not len(self.stretches):
            return vectors
        return torch.addmm(vectors, (vectors @ self.directions) * self.stretches, self.directions.T, beta=self.rest)


class EpochResult(NamedTuple):
    """Where an epoch of L-BFGS ended."""

    coordinates: Tensor
    curves: list[dict[str, float]]  # of the first run, after each pass
    has_converged: bool


class _Stalled(Exception):
    """Ends L-BFGS from within."""


class _BestSoFar:
    """Each run's best point in an epoch so far."""

    def __init__(self, start: Tensor, first: PassResult) -> None:
        self.best, self._lowest = start.clone(), first.value.clone()
        self.curves, self.totals = [_of_first_run(first)], [float(first.value.sum())]

    def add(self, coordinates: Tensor, result: PassResult) -> None:
        is_better = result.value < self._lowest
        self.best = torch.where(is_better[:, None], coordinates, self.best)
        self._lowest = torch.where(is_better, result.value, self._lowest)
        self.curves.append(_of_first_run(result) if is_better[0] else self.curves[-1])
        self.totals.append(float(self._lowest.sum()))

    def has_stalled(self, tolerance: float) -> bool:
        """Whether the last few passes gained almost nothing.

        Passes before the first gain do not count, since they go to finding the length of a step.
        """
        if len(self.totals) <= _PASSES_TO_STALL + 2:
            return False
        earlier, latest = self.totals[-1 - _PASSES_TO_STALL], self.totals[-1]
        return earlier < self.totals[0] and earlier - latest <= _PASSES_TO_STALL * tolerance * abs(latest)


@dataclass(frozen=True)
class Descent:
    """Runs epochs of L-BFGS on a problem, at one `pull`."""

    problem: SolverProblem
    runs: WeightedRows
    prior: Prior
    pull: float
    tolerance: float  # the share of the objective that a pass must gain
    first_step: float = 1.0

    def epoch(self, start: Tensor, on_pass: Callable[[int], None] = lambda _: None) -> EpochResult:
        """Run one epoch from `start`. Each run ends at the best point that it has seen."""
        first = self._measure(self.runs, start)
        seen = _BestSoFar(start, first)
        if not first.value.isfinite().all():
            return EpochResult(start, seen.curves, False)
        preconditioner = self._preconditioner(start[0])
        # L-BFGS shortens its first step if the gradient's absolute sum is above 1, and here that step is a good one.
        size = float(preconditioner.gradient(first.gradient).abs().sum())
        if not 0 < size < torch.inf:
            return EpochResult(start, seen.curves, True)
        whitened = torch.zeros_like(start, requires_grad=True)
        unused = [first]  # the first call of the closure is at `start`, which has been measured

        def closure() -> float:
            if unused:
                result = unused.pop()
            else:
                coordinates = start + preconditioner.step(whitened.detach() * size)
                result = self._measure(self.runs, coordinates)
                seen.add(coordinates, result)
                on_pass(len(seen.curves))
                if seen.has_stalled(self.tolerance):
                    raise _Stalled
            total = float(result.value.sum())
            gradient = preconditioner.gradient(result.gradient) / size
            if not (total < torch.inf and gradient.sum().isfinite()):  # a high value makes the line search turn back
                total = seen.totals[0] + 10 * size**2
                gradient = torch.zeros_like(gradient)
            whitened.grad = gradient.contiguous()
            return total / size**2

        # With the whole curvature, one small step shows the end. Otherwise a large one may still follow it.
        is_linear = self.problem.model.is_linear
        least_gain = self.tolerance * abs(seen.totals[0])
        if not (is_linear and preconditioner.is_whole):
            least_gain *= _SMALL_STEP
        with suppress(_Stalled):
            LBFGS(
                [whitened],
                lr=self.first_step,
                max_iter=PASSES_IN_AN_EPOCH,
                max_eval=PASSES_IN_AN_EPOCH - 1,
                tolerance_grad=0,
                tolerance_change=min(least_gain / size**2, 0.1 / start.numel()),
                history_size=min(max(3, _REMEMBERED_NUMBERS // (2 * start.numel())), _MOST_REMEMBERED),
                line_search_fn="strong_wolfe",
            ).step(closure)
        has_stopped = len(seen.curves) < PASSES_IN_AN_EPOCH - 1 or seen.has_stalled(self.tolerance)
        may_be_misled = is_linear and seen.totals[0] - seen.totals[-1] > _SETTLED * abs(seen.totals[0])
        return EpochResult(seen.best, seen.curves, has_stopped and not may_be_misled)

    def _measure(self, runs: WeightedRows, coordinates: Tensor) -> PassResult:
        """Take one pass over the rows, and add the prior's penalty."""
        result = self.problem.measure(runs, coordinates)
        prior_gradient = self.prior.stiffness(self.pull) * coordinates
        prior_value = (prior_gradient * coordinates).sum(1) / 2
        curves = result.curves
        if self.pull:
            curves = curves | {"train/penalty/pull": prior_value * self.problem.unit / runs.shares.sum(0)}
        return PassResult(result.value + prior_value, result.gradient + prior_gradient, curves)

    def _preconditioner(self, at: Tensor) -> Preconditioner:
        """Estimate the curvature at a point by finite differences of the gradient, on a sample of the rows.

        That works for any loss and any graph.
        """
        size, rows = len(at), float(self.runs.shares.sum(0).mean())
        diagonal = rows * self.prior.curvature + self.prior.stiffness(self.pull)
        scales = torch.where(diagonal > 0, diagonal.rsqrt(), 0)
        probed = probed_rows(self.problem, self.runs)
        is_whole = size <= _MOST_FOR_WHOLE_CURVATURE
        if not (is_whole or self.problem.model.is_linear or len(self.runs.rows) > _WORTH_PROBING * len(probed.rows)):
            return Preconditioner(scales, at.new_zeros(size, 0), at.new_zeros(0), 1.0)
        shares = probed.shares.mean(1, keepdim=True) * (len(self.runs.rows) / len(probed.rows))
        probe_step = _PROBE_STEP * rows**0.5

        def curvature(directions: Tensor) -> Tensor:
            """Multiply the scaled Hessian with each column of `directions`."""
            points = torch.cat([at[None], at + probe_step * scales * directions.T])
            groups = points.split(self.problem.model.most_runs)
            by_group = []
            for group in groups:
                rows_of_group = WeightedRows(probed.rows, shares.expand(-1, len(group)))
                by_group.append(self._measure(rows_of_group, group).gradient)
            gradients = torch.cat(by_group)
            return ((gradients[1:] - gradients[0]) * scales / probe_step).T.nan_to_num(0, 0, 0)

        if is_whole:
            basis = torch.eye(size, dtype=at.dtype)
        else:
            affordable = max(_FEWEST_DIRECTIONS, len(self.runs.rows) // _ROWS_FOR_A_DIRECTION)
            count = min(affordable, _MOST_DIRECTIONS, self.problem.model.most_runs)
            random = torch.randn(size, count, generator=torch.Generator().manual_seed(0)).to(at.dtype) / size**0.5
            basis = torch.linalg.qr(curvature(random)).Q
        within = basis.T @ curvature(basis)
        values, vectors = torch.linalg.eigh((within + within.T) / 2)
        stretches = values.abs().clamp(min=max(_FLATTEST * float(values.abs().max()), 1e-12)).rsqrt()
        rest = 0.0 if is_whole else float(stretches.max())
        return Preconditioner(scales, basis @ vectors, stretches - rest, rest)


def probed_rows(problem: SolverProblem, runs: WeightedRows) -> WeightedRows:
    """Sample as many rows as an estimate of the curvature can afford."""
    rows = max(_FEWEST_ROWS_PROBED, _WORK_OF_A_PROBE / problem.model.work, _SHARE_PROBED * len(runs.rows))
    return runs.sample(int(rows), problem.model.plan.spec.seed)


def _of_first_run(measure: PassResult) -> dict[str, float]:
    return {name: float(values[0]) for name, values in measure.curves.items()}
