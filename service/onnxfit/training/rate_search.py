"""Picks a learning rate by short trial runs.

It starts from a rate that suits the size of the model's matrices, and climbs a ladder of rates while that helps. Each
trial starts from the job's own first weights, and is judged on rows that it did not train on, so a rate that learns
its batches by ruining a pretrained model loses.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxfit.graph.roles import Role
from onnxfit.planning.plan import Plan
from onnxfit.spec import Sgd
from onnxfit.spec.schedules import Annealing
from onnxfit.training.engine import Engine
from onnxfit.training.groups import Group
from onnxfit.training.runners import seed_draws
from onnxfit.training.schedules import Scheduler

_RUNG = math.sqrt(10)
_TRIALS, _SHORTEST_TRIAL, _LONGEST_TRIAL = 5, 3, 200
_FORWARD_COST = 1 / 3  # of a step
_NARROW, _LONG_RUN_RUNGS = 200, 0.35
_FALL = 3  # rungs to go down after a trial that diverged
# Against Adam's rate. SGD's also depends on the size of the gradients, which is measured.
_RELATIVE_RATE = {"adam": 1.0, "adamw": 1.0, "rmsprop": 0.3, "adagrad": 10.0, "sgd": 1.0}


def trial_budget(plan: Plan) -> int:
    """In steps: a fifth of the job. A short job gets more, or its trials would say nothing."""
    length = plan.length
    return length.steps // 5 if length.epochs >= 10 else min(max(2 * length.steps_per_epoch, 30), max(length.steps, 30))


def choose_rates(plan: Plan, engine: Engine, start_over: Callable[[], None], should_stop: Callable[[], bool]) -> None:
    """Set the rate of each group that has none, unless told to stop. The step is left as before its first update.

    `start_over` puts the job's first weights back.
    """
    search = _Search(plan, engine, start_over, should_stop)
    rung = search.best_rung()
    search.reset()
    # A trial must settle within a few steps, so it favours less than a whole job can take. That margin is kept where
    # too much would do harm: in a wide model, which is likely pretrained, and under SGD, which would blow up.
    bounded = not any(isinstance(group.optimizer, Sgd) for group in plan.groups)
    if bounded and _width(plan, list(plan.weights)) < _NARROW:
        rung += _LONG_RUN_RUNGS
    if not should_stop():
        for group, rate in zip(engine.step.groups, search.rates(rung), strict=True):
            group.rate = float(f"{rate:.2g}") if group.rate is None else group.rate


class _Search:
    def __init__(
        self, plan: Plan, engine: Engine, start_over: Callable[[], None], should_stop: Callable[[], bool]
    ) -> None:
        self.plan, self.engine, self.start_over, self.should_stop = plan, engine, start_over, should_stop
        size, self.budget = plan.length.rows_per_step, float(trial_budget(plan))
        share = min(self.budget / _TRIALS, _LONGEST_TRIAL)
        rows = np.random.default_rng([plan.spec.seed, 5]).permutation(plan.train.rows)
        held = min(len(rows) // 4, max(size, int(share * size / 2)), 2048)
        self.judged = replace(plan.train, rows=np.sort(rows[:held]) if held else rows)
        self.judging_cost = _FORWARD_COST * math.ceil(len(self.judged.rows) / size)
        self.steps = max(int(share - self.judging_cost), _SHORTEST_TRIAL)
        self.batches = np.resize(rows[held:], (self.steps, size))
        self.first_rates = [self._first_rate(group) for group in engine.step.groups]
        self.losses: dict[float, float] = {}

    def rates(self, rung: float) -> list[float]:
        groups = zip(self.engine.step.groups, self.first_rates, strict=True)
        return [first * _RUNG**rung if group.rate is None else group.rate for group, first in groups]

    def reset(self) -> None:
        self.start_over()
        self.engine.step.forget()

    def best_rung(self) -> float:
        losses, rung = self.losses, 0
        while self.budget >= self.steps + self.judging_cost and not self.should_stop():
            losses[rung] = self._trial(rung)
            best = min(losses, key=lambda each: (losses[each], each))
            if math.isinf(losses[best]):
                rung = int(best) - _FALL
            elif untried := [each for each in (best + 1, best - 1) if each not in losses]:
                rung = int(untried[0])
            else:
                return best + _vertex(*(losses[best + offset] for offset in (-1, 0, 1)))
        finite = [each for each in losses if math.isfinite(losses[each])]
        return min(finite, key=lambda each: (losses[each], each), default=rung)

    def _trial(self, rung: float) -> float:
        """The loss after a short job with a schedule like the real one's."""
        self.reset()
        numbers = np.arange(self.steps)
        shape = Scheduler(Annealing(kind="cosine", warmup_steps=self.steps // 8), self.steps).factors(1, numbers)
        rates, first = np.outer(shape, self.rates(rung)), None
        for at in numbers:
            if self.should_stop():
                return math.inf
            self.budget -= 1
            rows, following = self.batches[at : at + 1], self.batches[(at + 1) % self.steps]
            batches = self.engine.feeder.batches(self.plan.train, rows, following)
            measures = self.engine.run(batches, numbers[at : at + 1], rates[at : at + 1])
            loss = float(self.engine.step.curves.named(measures[:, 0])["train/loss"][0])
            first = first or abs(loss)
            if not loss < 1e4 * first + 1:
                return math.inf
        self.budget -= self.judging_cost
        loss = self.engine.scores(replace(self.plan, reported={}), self.judged)["loss"]
        return loss if math.isfinite(loss) else math.inf

    def _first_rate(self, group: Group) -> float:
        """Wide layers add up many small changes, so they need smaller ones."""
        rate = 0.15 / _width(self.plan, group.plan.weights) * _RELATIVE_RATE[group.plan.optimizer.kind]
        if isinstance(group.plan.optimizer, Sgd) and group.rate is None:
            self.budget -= 1
            seed_draws(self.engine.step, 0)
            size = self.engine.step.gradient_size(self.engine.step.batch(self.batches[0]), group.plan.weights)
            rate *= (1 - group.plan.optimizer.momentum) / size if 0 < size < math.inf else 1
        return rate


def _width(plan: Plan, names: list[str]) -> float:
    """The side of a typical matrix among these weights. Tables do not count, as they are read a row at a time."""
    matrices = [plan.weights[name] for name in names if plan.weights[name].role is Role.MATRIX]
    layers = [each for each in matrices if any(use.node.op_type != "Gather" for use in each.uses)]
    sizes = np.array([math.prod(each.stored.shape) for each in layers] or [100], np.float64)
    return math.sqrt(np.average(sizes, weights=sizes))


def _vertex(below: float, best: float, above: float) -> float:
    """How far from the middle rung a parabola through three losses is lowest."""
    curvature = below - 2 * best + above
    return (below - above) / (2 * curvature) if 0 < curvature < math.inf else -0.5
