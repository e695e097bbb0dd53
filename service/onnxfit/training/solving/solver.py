"""Takes an `lbfgs` job through its epochs. Its first run is the job's own, and each fold is one more."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.spec import Lbfgs
from onnxfit.training.evaluation.scoring import evaluate_module
from onnxfit.training.listeners import EpochDone, StepsDone
from onnxfit.training.loop import divergence
from onnxfit.training.solving.descent import Descent, Prior
from onnxfit.training.solving.model import SolverModel
from onnxfit.training.solving.problem import SolverProblem, WeightedRows
from onnxfit.training.solving.pull import choose_pull
from onnxfit.training.solving.rows import FeatureReader
from onnxfit.training.trials.trial import trial_splits

# The share of the objective that a pass must gain. Only a linear model has one best solution, worth finding exactly.
# Trees have far more coordinates than the rows can tell apart, and most further steps would only shuffle those.
_EXACT, _EXACT_ON_MANY_ROWS, _NEAR, _NEAR_FOR_TREES = 1e-9, 1e-6, 2e-4, 2e-3
_WORK_OF_A_SAMPLE, _FEWEST_SAMPLED, _MOST_SAMPLED = 3e7, 10_000, 30_000  # nanoseconds for a pass, and rows
_ROWS_TO_SCORE = 900  # more folds than hold these out would hardly change the choice
_WORTH_A_START = 4  # times as many rows as a sample has
_SECOND_SAMPLE, _MOST_BYTES_SAMPLED = 1 / 8, 2**27  # a share of the rows, and what its features may take


@dataclass
class SolverState:
    """All that lasts from one epoch to the next, and so all that a checkpoint needs."""

    coordinates: Tensor  # [runs, coordinates]
    epochs: int = 0
    passes: int = 0
    has_converged: bool = False


class Solver:
    """Holds a job's problem and its coordinates. Its constructor and methods raise `Stopped` if asked to stop."""

    def __init__(self, reader: FeatureReader, start: Mapping[str, Tensor]) -> None:
        """Read the training rows. The weights in `start` take the place of the uploaded ones."""
        self.plan, self._module, self.start = reader.plan, reader.module, start
        self._model = SolverModel(reader, start)
        self._problem = SolverProblem(self._model, self._model.rows, reader.should_stop)
        runs = [self.plan.train, *(self.plan.fold(fold)[0] for fold in range(len(self.plan.folds)))]
        self._runs = self._among_training_rows(runs)
        self._prior = Prior(self._problem, self._runs)
        self._sampled = int(np.clip(_WORK_OF_A_SAMPLE / self._model.work, _FEWEST_SAMPLED, _MOST_SAMPLED))
        self.state = SolverState(self._model.origin(len(runs)))

    @property
    def device(self) -> torch.device:
        """The device of the layers before the solved ones. The solver itself computes on the CPU."""
        return self._module.options.device

    @property
    def is_finished(self) -> bool:
        return self.state.has_converged or self.state.epochs >= self.plan.length.epochs

    def best_pull(self, show: Callable[[int], None]) -> float:
        """Choose the `pull` by trials, on a sample if the dataset is large.

        A pull weighs against the sum of the losses and not their mean, so the sample's carries over to all rows.
        """
        plan, parts = self.plan, trial_splits(self.plan)
        parts = parts[: -(-_ROWS_TO_SCORE // len(parts[0][1].rows))]
        runs = self._among_training_rows([train for train, _ in parts]).sample(self._sampled, plan.spec.seed)
        if plan.validation:
            held = self._validation
        else:
            held = self._among_training_rows([held for _, held in parts])
            if len(parts) == 1:
                places = np.flatnonzero(held.shares[:, 0])
                held = WeightedRows(held.rows.only(places), held.shares[places])
        descent = Descent(self._problem, runs, self._prior, 0, self._loose_tolerance)
        return choose_pull(descent, held.sample(self._sampled, plan.spec.seed), self._keeps_old_rows, show)

    def run_epoch(self, optimizer: Lbfgs, on_pass: Callable[[int], None]) -> tuple[StepsDone, EpochDone]:
        """Run one epoch of L-BFGS on all runs, and return its curves as a trainer's events."""
        assert isinstance(optimizer.pull, float)
        assert isinstance(optimizer.learning_rate, float)
        state = self.state
        descent = Descent(
            self._problem, self._runs, self._prior, optimizer.pull, self._tolerance, optimizer.learning_rate
        )
        start = state.coordinates
        if not state.epochs:
            start = self._rough_solution(descent)
        coordinates, curves, has_converged = descent.epoch(start, on_pass)
        if not np.isfinite(list(curves[-1].values())).all():
            raise divergence("The loss is not finite")
        steps = np.arange(len(curves)) + state.passes + 1
        self.state = state = SolverState(coordinates, state.epochs + 1, int(steps[-1]), has_converged)
        by_step = {name: np.array([each[name] for each in curves]) for name in curves[0]}
        at_the_end = curves[-1] | self._validation_curves()
        return StepsDone(state.epochs, steps, by_step), EpochDone(state.epochs, state.passes, at_the_end)

    def weights(self) -> dict[str, Tensor]:
        """Return the weights of the job's own run."""
        return {name: each[0] for name, each in self._model.weights(self.state.coordinates[:1]).items()}

    def load(self, fold: int | None = None) -> None:
        """Give the module the job's own weights, or a fold's."""
        self._model.load(self.state.coordinates[0 if fold is None else fold + 1])

    @property
    def _has_many_rows(self) -> bool:
        return len(self._runs.rows) >= _WORTH_A_START * self._sampled

    @property
    def _tolerance(self) -> float:
        if not self._model.is_linear:
            return self._loose_tolerance
        return _EXACT_ON_MANY_ROWS if self._has_many_rows else _EXACT

    @property
    def _loose_tolerance(self) -> float:
        return _NEAR_FOR_TREES if self._model.has_trees else _NEAR

    def _rough_solution(self, descent: Descent) -> Tensor:
        """Return a start for the first epoch. With many rows, samples get most of the way in a fraction of the time."""
        coordinates, rows = self.state.coordinates, self._runs.rows
        if not self._has_many_rows:
            return coordinates
        row_bytes = 1 + sum(each[0].nbytes for each in rows.features)
        larger = int(min(_SECOND_SAMPLE * len(rows), _MOST_BYTES_SAMPLED / row_bytes))
        sizes = [self._sampled]
        if larger > 2 * self._sampled:
            sizes.append(larger)
        for size in sizes:
            on_a_sample = replace(
                descent, runs=self._runs.sample(size, self.plan.spec.seed), tolerance=self._loose_tolerance
            )
            coordinates = on_a_sample.epoch(coordinates).coordinates
        return coordinates

    def _among_training_rows(self, parts: list[Examples]) -> WeightedRows:
        """Return the training rows with a run for each of these subsets of them."""
        rows = self.plan.train.rows
        return WeightedRows(
            self._model.rows, torch.from_numpy(np.stack([_shares(rows, each) for each in parts], axis=1))
        )

    @cached_property
    def _validation(self) -> WeightedRows:
        assert self.plan.validation
        rows = self._model.read(self.plan.validation.sample(self._sampled, self.plan.spec.seed))
        return WeightedRows(rows, torch.ones(len(rows), 1))

    def _validation_curves(self) -> dict[str, float]:
        plan = self.plan
        every = plan.spec.split.every_epochs if plan.spec.split else 1
        if not plan.validation or (self.state.epochs % every and not self.is_finished):
            return {}
        self.load()
        scores = evaluate_module(plan, self._module, plan.validation).scores
        return {f"validation/{name}": score for name, score in scores.items()}

    def _keeps_old_rows(self, coordinates: Tensor) -> bool:
        """Whether these coordinates lose no more than `preserve.max_drop` on the old rows."""
        preserve = self.plan.spec.preserve
        if not (preserve and self.plan.preserved):
            return True
        return self._old_quality_at_start - self._old_quality(coordinates) <= preserve.max_drop

    @cached_property
    def _old_quality_at_start(self) -> float:
        return self._old_quality(torch.zeros_like(self.state.coordinates[0]))

    def _old_quality(self, coordinates: Tensor) -> float:
        assert self.plan.preserved
        self._model.load(coordinates)
        return evaluate_module(replace(self.plan, reported={}), self._module, self.plan.preserved).summary().quality


def _shares(rows: Array, part: Examples) -> Array:
    """Return the weight that a subset gives each of these rows. Old rows together weigh their share of an epoch."""
    shares = np.isin(rows, part.rows, kind="table").astype(np.float32)
    if part.replay and (old := np.count_nonzero(part.rows >= part.replay.first_row)):
        shares[rows >= part.replay.first_row] *= (part.rows_per_epoch - len(part.new.rows)) / old
    return shares
