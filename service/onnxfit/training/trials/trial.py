"""One trial: a short job from the starting weights, scored on rows that it does not train on."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.errors import InvalidSpec, TrainingFailed
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.planning.validation import held_out
from onnxfit.planning.weights.groups import GroupPlan, usual_adam_rate
from onnxfit.targets.terms import LossTerm
from onnxfit.training.evaluation.scoring import ScoreSummary
from onnxfit.training.execution.engine import Engine
from onnxfit.training.optim.rules import rule_for
from onnxfit.training.step.runners import seed_random_operators
from onnxfit.training.trials.runs import RunSetup
from onnxfit.training.trials.statistics import settle_statistics

RUNG = math.sqrt(10)  # the ratio between neighbouring learning rates in the search
TrialSplit = tuple[Examples, Examples]  # the rows that a trial trains on, and those that it is scored on


@dataclass(frozen=True)
class Recipe:
    """The settings that the trials choose between."""

    rung: float  # each one up multiplies the rates by `RUNG`
    steps: int
    batch_norm: str


class Trials:
    """Runs trials of one job, and scores them. It first scores the untrained model, for comparison."""

    def __init__(
        self, setup: RunSetup, parts: list[TrialSplit], judged_rows: int, show: Callable[[int, int], None]
    ) -> None:
        """A trial runs once for each of the `parts`, and is scored on up to `judged_rows` rows of each.

        `show` is told the steps that a trial has taken, and all its steps.
        """
        self._setup, self._show = setup, show
        plan, seed = setup.plan, setup.plan.spec.seed
        self.parts = [(train, held.sample(judged_rows, seed)) for train, held in parts]
        # Where the trials choose the length, the job takes at least one epoch.
        self._fewest_steps_of_the_job = plan.length.steps if plan.spec.epochs else plan.length.steps_per_epoch
        self._old_rows = plan.preserved.sample(judged_rows, seed) if plan.preserved else None

        automatic = [group for group in plan.groups if group.optimizer.learning_rate == "auto"]
        starts = []
        for train, held in self.parts:
            with closing(setup.on_rows(train).engine()) as engine:
                starts.append(_summary(engine, held))
                self._old_at_start = self._on_old_rows(engine)
                self._first_rates = {group.place: _first_rate(plan, group, engine) for group in automatic}
        self.untrained_loss = self._mean([self._score(each, self._old_at_start) for each in starts])
        self.untrained_skill = self._mean([each.skill for each in starts])
        # The loss of the best constant prediction, worked out from the skill. It may be NaN.
        self.constant_loss = self._mean([each.loss / max(1 - each.skill, 1e-12) for each in starts])
        is_exact = all(each.is_exact for each in starts) and not self._old_rows
        self.has_nothing_to_learn = is_exact or all(map(LossTerm.has_nothing_to_learn, plan.train.terms, plan.absent))

    def job_for(self, recipe: Recipe, epochs: int) -> RunSetup:
        """Set up the job itself, with the recipe's rates and `batch_norm`."""
        setup = self._setup.with_batch_norm(recipe.batch_norm).lasting(epochs, self._setup.plan.spec.max_steps)
        return setup.with_groups([self._with_rate(group, recipe.rung) for group in setup.plan.groups])

    def loss(self, recipe: Recipe) -> float:
        """Run a trial and return its loss, which is infinite if it diverges, or forgets the rows in `preserve`."""
        losses = []
        for train, held in self.parts:
            losses.append(self._loss_on(recipe, train, held))
            if math.isinf(losses[-1]):
                return math.inf
        return self._mean(losses)

    def _loss_on(self, recipe: Recipe, train: Examples, held: Examples) -> float:
        setup = self._setup.with_batch_norm(recipe.batch_norm).on_rows(train).lasting(recipe.steps, recipe.steps)
        groups = [self._with_rate(_with_short_warmup(group, recipe.steps), recipe.rung) for group in setup.plan.groups]
        setup = setup.with_groups(groups)
        with closing(setup.engine()) as engine:
            try:
                setup.run(engine, self._show, back_off=False)
            except TrainingFailed as failure:
                if failure.code != "diverged":
                    raise
                return math.inf
            if setup.plan.spec.init == "keep":
                settle_statistics(setup.plan, setup.module, recipe.steps, self._fewest_steps_of_the_job)
            return self._score(_summary(engine, held), self._on_old_rows(engine))

    def _with_rate(self, group: GroupPlan, rung: float) -> GroupPlan:
        """Replace a rate of `auto` by the one at this rung."""
        if group.optimizer.learning_rate != "auto":
            return group
        return group.at_rate(self._first_rates[group.place] * RUNG**rung)

    def _on_old_rows(self, engine: Engine) -> ScoreSummary | None:
        return engine.summary(self._old_rows) if self._old_rows else None

    def _score(self, new: ScoreSummary, old: ScoreSummary | None) -> float:
        """Mix the loss on the new rows with that on the preserved ones. It is infinite if those lose too much."""
        loss, preserve = new.loss, self._setup.plan.spec.preserve
        if old and preserve and self._old_at_start:
            if self._old_at_start.quality - old.quality > preserve.max_drop:
                return math.inf
            loss = (1 - preserve.share) * loss + preserve.share * old.loss
        return loss if math.isfinite(loss) else math.inf

    def _mean(self, losses: list[float]) -> float:
        return float(np.average(losses, weights=[len(held.rows) for _, held in self.parts]))


def _summary(engine: Engine, held: Examples) -> ScoreSummary:
    """Score the model on the held-out rows.

    Their loss alone would not show what is forgotten, so any pull towards the starting outputs counts too.
    """
    summary = engine.summary(held)
    if engine.step.anchor.holds_outputs:
        return summary._replace(loss=engine.objective(held))
    return summary


def trial_splits(plan: Plan) -> list[TrialSplit]:
    """Split the rows for trials: into each of the job's folds, or else once.

    A job with no validation is to fit its own rows, but not by ruining the model for all others. So half of the rows
    that score its trials are trained on, and half are not.
    """
    if plan.folds:
        return [plan.fold(place) for place in range(len(plan.folds))]
    if plan.validation:
        return [(plan.train, plan.validation)]
    new = plan.train.new
    try:
        seen, unseen = held_out(new, plan.spec.seed)
    except InvalidSpec:  # the rows are all alike
        return [(plan.train, new)]
    scored = np.concatenate([seen.sample(len(unseen.rows), plan.spec.seed).rows, unseen.rows])
    old = plan.train.rows[len(new.rows) :]
    return [(replace(plan.train, rows=np.concatenate([seen.rows, old])), replace(new, rows=scored))]


def _with_short_warmup(group: GroupPlan, steps: int) -> GroupPlan:
    """Cut the warm-up to an eighth of the trial, which the job's own warm-up could outlast."""
    warmup = min(group.schedule.warmup_steps, steps // 8)
    return replace(group, schedule=group.schedule.model_copy(update={"warmup_steps": warmup}))


def _first_rate(plan: Plan, group: GroupPlan, engine: Engine) -> float:
    """Guess a group's learning rate, for the search to start from."""

    def gradient_size() -> float:
        seed_random_operators(engine.step, 0)
        rows = engine.plan.train.sample(engine.batch_size, plan.spec.seed).rows
        return engine.step.gradient_size(engine.step.batch(rows), group.weights)

    adam_rate = usual_adam_rate([plan.weights[name] for name in group.weights])
    return adam_rate * rule_for(group.optimizer).relative_rate(gradient_size)
