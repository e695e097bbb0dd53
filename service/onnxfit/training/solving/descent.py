"""Minimises a problem with `torch.optim.LBFGS`, in coordinates in which its curvature is about the same every way."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from onnxfit.planning.length import PASSES_IN_AN_EPOCH
from onnxfit.training.solving.problem import Measure, Runs, SolverProblem

_MOST_FOR_WHOLE_CURVATURE = 256  # coordinates. With more, only the stiffest directions are found.
# The dearer a pass is, the more a look at the curvature is worth.
_FEWEST_DIRECTIONS, _MOST_DIRECTIONS, _ROWS_FOR_A_DIRECTION = 16, 64, 1000
_WORK_OF_A_PROBE, _FEWEST_ROWS_PROBED, _SHARE_PROBED = 1e6, 1024, 1 / 64  # nanoseconds for one direction
_WORTH_PROBING = 4  # times as many rows as a probe takes. With fewer, more passes are the cheaper way.
_NUDGE = 0.02  # of the outputs, in their own units, to see how the gradient changes
_FLATTEST = 1e-6  # of the largest curvature. Below that, single precision shows only rounding.
# No loss sees a shift of all classes' scores, so only this keeps them from wandering off and losing their digits.
_LOOSEST = 1e-3
_REMEMBERED_NUMBERS, _MOST_REMEMBERED = 2**25, 8
_PASSES_TO_STALL, _SMALL_STEP = 4, 0.01  # the latter is a share of the tolerance
_SETTLED = 0.01  # an epoch that gains a larger share of the objective may have been misled by its curvature


class Prior:
    """How firmly each coordinate is held at 0.

    At a pull of 1, the changes that it allows would together move the outputs by about one of their units: a logit,
    or the target's spread. The factor on the old scores is held as loosely as that whatever the pull.
    """

    def __init__(self, problem: SolverProblem, runs: Runs) -> None:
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
            per_pull += [torch.full_like(pulled, float(pulled.sum()) * len(model.parts) or 1), 0 * own[len(pulled) :]]
            fixed += [0 * pulled, factors.clamp(max=1), 0 * free, torch.ones_like(loose)]
        self._per_pull, self._fixed = torch.cat(per_pull), torch.cat(fixed)
        if all(term.classifies for term in model.plan.train.terms):
            self._fixed += _LOOSEST * self.sensitivity

    def stiffness(self, pull: float) -> Tensor:
        return pull * self._per_pull + self._fixed


@dataclass(frozen=True)
class Metric:
    """The inverse square root of the curvature: by coordinate, and then along the stiffest directions."""

    scales: Tensor
    directions: Tensor  # [coordinates, directions]
    stretches: Tensor  # along each direction, less `rest`
    rest: float

    @property
    def is_whole(self) -> bool:
        return not self.rest

    def step(self, even: Tensor) -> Tensor:
        return self._turned(even) * self.scales

    def gradient(self, gradient: Tensor) -> Tensor:
        return self._turned(gradient * self.scales)

    def _turned(self, vectors: Tensor) -> Tensor:
        if not len(self.stretches):
            return vectors
        return torch.addmm(vectors, (vectors @ self.directions) * self.stretches, self.directions.T, beta=self.rest)


class Epoch(NamedTuple):
    coordinates: Tensor
    curves: list[dict[str, float]]  # of the first run, after each pass
    has_converged: bool


class _Stalled(Exception):
    """Ends L-BFGS from within."""


class _Seen:
    """Each run's best point in an epoch so far."""

    def __init__(self, start: Tensor, first: Measure) -> None:
        self.best, self._lowest = start.clone(), first.value.clone()
        self.curves, self.totals = [_of_first_run(first)], [float(first.value.sum())]

    def add(self, coordinates: Tensor, found: Measure) -> None:
        is_better = found.value < self._lowest
        self.best = torch.where(is_better[:, None], coordinates, self.best)
        self._lowest = torch.where(is_better, found.value, self._lowest)
        self.curves.append(_of_first_run(found) if is_better[0] else self.curves[-1])
        self.totals.append(float(self._lowest.sum()))

    def has_stalled(self, tolerance: float) -> bool:
        """The passes before the first gain do not count, since they go to finding the length of a step."""
        if len(self.totals) <= _PASSES_TO_STALL + 2:
            return False
        earlier, latest = self.totals[-1 - _PASSES_TO_STALL], self.totals[-1]
        return earlier < self.totals[0] and earlier - latest <= _PASSES_TO_STALL * tolerance * abs(latest)


@dataclass(frozen=True)
class Descent:
    problem: SolverProblem
    runs: Runs
    prior: Prior
    pull: float
    tolerance: float  # the share of the objective that a pass must gain
    first_step: float = 1.0

    def epoch(self, start: Tensor, on_pass: Callable[[int], None] = lambda _: None) -> Epoch:
        """Each run goes on from `start`, and is left at the best point that it has seen."""
        first = self._measure(self.runs, start)
        seen = _Seen(start, first)
        if not first.value.isfinite().all():
            return Epoch(start, seen.curves, False)
        metric = self._metric(start[0])
        # L-BFGS shortens its first step if the gradient's absolute sum is above 1, and here that step is a good one.
        size = float(metric.gradient(first.gradient).abs().sum())
        if not 0 < size < torch.inf:
            return Epoch(start, seen.curves, True)
        even, unused = torch.zeros_like(start, requires_grad=True), [first]

        def closure() -> float:
            if unused:
                found = unused.pop()
            else:
                coordinates = start + metric.step(even.detach() * size)
                seen.add(coordinates, found := self._measure(self.runs, coordinates))
                on_pass(len(seen.curves))
                if seen.has_stalled(self.tolerance):
                    raise _Stalled
            total, gradient = float(found.value.sum()), metric.gradient(found.gradient) / size
            if not (total < torch.inf and gradient.sum().isfinite()):  # the line search is to turn back
                total, gradient = seen.totals[0] + 10 * size**2, torch.zeros_like(gradient)
            even.grad = gradient.contiguous()
            return total / size**2

        # With the whole curvature, one small step shows the end. Otherwise a large one may still follow it.
        is_linear = self.problem.model.is_linear
        least_gain = self.tolerance * abs(seen.totals[0]) * (1 if is_linear and metric.is_whole else _SMALL_STEP)
        with suppress(_Stalled):
            torch.optim.LBFGS(
                [even],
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
        return Epoch(seen.best, seen.curves, has_stopped and not may_be_misled)

    def _measure(self, runs: Runs, coordinates: Tensor) -> Measure:
        found = self.problem.measure(runs, coordinates)
        force = self.prior.stiffness(self.pull) * coordinates
        held = (force * coordinates).sum(1) / 2
        curves = found.curves
        if self.pull:
            curves = curves | {"train/penalty/pull": held * self.problem.unit / runs.shares.sum(0)}
        return Measure(found.value + held, found.gradient + force, curves)

    def _metric(self, at: Tensor) -> Metric:
        """From how the gradient changes on a sample of the rows, which serves any loss and any graph."""
        size, rows = len(at), float(self.runs.shares.sum(0).mean())
        diagonal = rows * self.prior.curvature + self.prior.stiffness(self.pull)
        scales = torch.where(diagonal > 0, diagonal.rsqrt(), 0)
        probed = probed_rows(self.problem, self.runs)
        is_whole = size <= _MOST_FOR_WHOLE_CURVATURE
        if not (is_whole or self.problem.model.is_linear or len(self.runs.rows) > _WORTH_PROBING * len(probed.rows)):
            return Metric(scales, at.new_zeros(size, 0), at.new_zeros(0), 1.0)
        shares = probed.shares.mean(1, keepdim=True) * (len(self.runs.rows) / len(probed.rows))
        nudge = _NUDGE * rows**0.5

        def curvature(directions: Tensor) -> Tensor:
            points = torch.cat([at[None], at + nudge * scales * directions.T])
            groups = points.split(self.problem.model.most_runs)
            found = [self._measure(Runs(probed.rows, shares.expand(-1, len(each))), each).gradient for each in groups]
            gradients = torch.cat(found)
            return ((gradients[1:] - gradients[0]) * scales / nudge).T.nan_to_num(0, 0, 0)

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
        return Metric(scales, basis @ vectors, stretches - rest, rest)


def probed_rows(problem: SolverProblem, runs: Runs) -> Runs:
    """As many as a look at the curvature can afford."""
    rows = max(_FEWEST_ROWS_PROBED, _WORK_OF_A_PROBE / problem.model.work, _SHARE_PROBED * len(runs.rows))
    return runs.sample(int(rows), problem.model.plan.spec.seed)


def _of_first_run(measure: Measure) -> dict[str, float]:
    return {name: float(values[0]) for name, values in measure.curves.items()}
