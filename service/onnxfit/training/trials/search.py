"""Chooses a job's rate, its length and whether BatchNorm's statistics move, by trial runs.

Short trials find the rates that do no harm, and then the best of those. Longer and longer ones follow, for as long as
they do better and the budget lasts. Not training at all is the first candidate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress

from onnxfit.planning.cost import Cost
from onnxfit.planning.length import USUAL_EPOCHS
from onnxfit.planning.plan import Plan
from onnxfit.training import initialisation
from onnxfit.training.trials.budget import FEWEST_TRIALS, TrialBudget
from onnxfit.training.trials.runs import RunSetup
from onnxfit.training.trials.trial import Recipe, Trials, trial_splits

_MOST_TRIALS_OF_A_LENGTH = 16
_UNCHANGED = 0.002  # a loss that moves by a smaller share has not changed
_WORTH_LONGER = 0.03  # the share of the loss that a trial must gain for a longer one to be tried
_BY_CHANCE = 6  # over the rows that score it: the share of the loss that a lucky trial gains
_FITTED, _SOLVED = 0.7, 1e-3  # of the untrained loss
_BEGUN = 0.95  # of a constant guess's loss
_SURE = 0.03  # a cross-entropy below which a classifier only grows surer
_RUNGS_PER_DECADE, _MOST_RUNGS_DOWN = 0.3, 1.0  # for a job that is longer than its trials
_MUCH_LONGER, _NEARLY = 8, 0.75  # and the share of the best gain that a lower rate must then reach
_KNOWS_THE_TASK = 0.1  # the skill from which a detector or a segmenter has something to lose
_SHARE_IN_PRODUCTS = 0.25
_STEPS_TO_SHOW_HARM = 8
_STEPS_ON_CLIPS = 200
_READS = 0.05  # of a constant guess's loss
_RUNG_TO_READ, _STEPS_TO_READ, _SECONDS_TO_READ = 0.5, 1500, 600.0
_STEPS_TO_READ_BETTER, _MOST_EPOCHS_TO_READ = 400, 300


def search(setup: RunSetup, show: Callable[[int, int, int], None]) -> RunSetup:
    """Run the trials, and return the job with a value for each `auto`. Its module is left with the first weights.

    `show` is told the trial's number, its steps so far, and all its steps.
    """
    job = _RateSearch(setup, show).best_job()
    initialisation.start_over(setup.plan, setup.module)
    return job


class _RateSearch:
    """One job's search. Rates are rungs on a geometric ladder, and each recipe is tried at most once."""

    def __init__(self, setup: RunSetup, show: Callable[[int, int, int], None]) -> None:
        plan = setup.plan
        self.setup, self.spec, self.show = setup, plan.spec, show
        self.count = 0  # of the trials so far
        self.cost = Cost.of(plan.program, plan.train, plan.trained, setup.module)
        self.budget = TrialBudget(plan, self.cost, trial_splits(plan))
        self.trials = Trials(setup, self.budget.parts, self.budget.judged_rows, self._show)
        self.losses: dict[Recipe, float] = {}

    def best_job(self) -> RunSetup:
        """Choose the rate, then `batch_norm`, then the length."""
        chooses_batch_norm = self.spec.batch_norm == "auto"
        first = Recipe(0, self.budget.first_steps, "fixed" if chooses_batch_norm else self.spec.batch_norm)
        if self.trials.has_nothing_to_learn:
            return self.trials.job_for(replace(first, rung=-math.inf), self.spec.epochs or 1)
        if self.setup.plan.train.are_annotated:
            return self.trials.job_for(self._for_boxes_or_masks(first), self.setup.plan.length.epochs)
        best = self._climb(self._harmless(first))
        if chooses_batch_norm:
            best = self._with_better_statistics(best)
        best, wants_longer = self._lengthened(best)
        if self._is_learning_to_read(best):
            return self._for_learning_to_read(best)
        if not self.spec.validation and self._loss(best) > _FITTED * self.trials.untrained_loss:
            best = self._fitting_own_rows(best)
        return self._job_like(best, wants_longer)

    def _for_boxes_or_masks(self, first: Recipe) -> Recipe:
        """Take the highest usual rate that does no harm.

        Such a model finds its small and rare objects only after hundreds of steps, and only at a high rate. A trial
        that is short enough to afford cannot show that, so the one with the lowest loss would mislead.
        """
        plan = self.setup.plan
        is_new_task = not self.trials.untrained_skill >= _KNOWS_THE_TASK
        rung = 1 if is_new_task else 0
        is_a_transformer = _is_a_transformer(plan)
        if is_a_transformer:
            rung = -1
        steps, choices = min(first.steps, _STEPS_TO_SHOW_HARM), [first.batch_norm]
        if self.spec.batch_norm == "auto":
            choices = ["update"] if is_new_task else ["fixed", "update"]
        if is_a_transformer and is_new_task:  # its loss may rise for a few steps at any rate, which is no sign of harm
            return Recipe(rung, steps, choices[0])
        return min((self._harmless(Recipe(rung, steps, each), step=1) for each in choices), key=self._loss)

    def _is_learning_to_read(self, best: Recipe) -> bool:
        """Whether a recogniser starts out no better than a guess, and the best trial has left it much to learn."""
        reads = any(term.spec.kind == "ctc" for term in self.setup.plan.train.terms)
        return reads and self.trials.untrained_skill <= 0 and self._loss(best) > _READS * self.trials.constant_loss

    def _for_learning_to_read(self, best: Recipe) -> RunSetup:
        """Give the job enough steps, and the usual rate unless a trial has begun to read.

        A new recogniser gives only blanks for hundreds of steps. Until then all rates look alike, even one so high that
        it would never get further.
        """
        plan, wanted = self.setup.plan, _STEPS_TO_READ
        if self._loss(best) > _BEGUN * self.trials.constant_loss:
            batch_norm = "update" if self.spec.batch_norm == "auto" else self.spec.batch_norm
            best = Recipe(0 if _is_a_transformer(plan) else _RUNG_TO_READ, best.steps, batch_norm)
        else:
            wanted = min(max(_MUCH_LONGER * best.steps, _STEPS_TO_READ_BETTER), wanted)
            best = replace(best, rung=self._rung_for(best, wanted / best.steps))
        steps = min(wanted, _SECONDS_TO_READ / self.cost.of_step(plan.length.rows_per_step))
        epochs = min(math.ceil(steps / plan.length.steps_per_epoch), _MOST_EPOCHS_TO_READ)
        epochs = max(epochs, min(self.budget.most_epochs, USUAL_EPOCHS))
        return self.trials.job_for(best, self.spec.epochs or epochs)

    def _lengthened(self, latest: Recipe) -> tuple[Recipe, bool]:
        """Try longer and longer trials. Returns the best, and whether only the budget ended them."""
        best, direction = latest, self._better_side(latest)
        wants_longer = self._wants_longer(self.trials.untrained_loss, self._loss(latest))
        has_length = self.spec.epochs is not None
        while (wants_longer or has_length) and (steps := self.budget.longer(latest.steps)):
            longer = replace(latest, steps=steps)
            if self._loss(longer) > self._loss(latest):  # it has begun to learn the noise
                direction = -1
            latest = self._climb(longer, [direction])
            # A longer trial hardly bears a rate that was too high for a shorter one.
            has_met_the_limit = direction > 0 and replace(latest, rung=latest.rung + 1) in self.losses
            if latest == longer or has_met_the_limit:
                direction = -direction
            wants_longer = self._wants_longer(self._loss(best), self._loss(latest))
            if has_length or self._loss(latest) < self._loss(best) - _UNCHANGED * abs(self._loss(best)):
                best = latest
        return best, wants_longer

    def _fitting_own_rows(self, recipe: Recipe) -> Recipe:
        """Find the lowest rate that fits the training rows.

        This is for a job with no validation, whose rows teach little about others.
        """
        train = self.setup.plan.train
        self.trials = Trials(self.setup, [(train, train.new)], self.budget.judged_rows, self._show)
        self.losses = {}
        while self._loss(recipe) > _FITTED * self.trials.untrained_loss and len(self.losses) < _MOST_TRIALS_OF_A_LENGTH:
            higher = replace(recipe, rung=recipe.rung + 1)
            if not (self._loss(higher) < self._loss(recipe) or self._is_unchanged(higher)):
                break
            recipe = higher
        return min(self.losses, key=lambda each: (self.losses[each], each.rung))

    def _wants_longer(self, before: float, after: float) -> bool:
        """Whether the loss fell by more than chance gives, with something left to gain; or learning is yet to begin."""
        if after > _BEGUN * self.trials.constant_loss:
            return True
        least = max(_WORTH_LONGER, _BY_CHANCE / sum(len(held.rows) for _, held in self.trials.parts))
        classifies = all(term.classifies for term in self.trials.parts[0][0].terms)
        low_enough = _SURE if classifies else _SOLVED * self.trials.untrained_loss
        is_solved = 0 <= after < low_enough
        return before - after > least * abs(after) and not is_solved

    def _better_side(self, recipe: Recipe) -> int:
        """Return -1 or 1, for the neighbouring rate that had the lower loss."""
        return min((-1, 1), key=lambda way: self.losses.get(replace(recipe, rung=recipe.rung + way), math.inf))

    def _harmless(self, recipe: Recipe, step: int = 2) -> Recipe:
        """Lower the rate until a trial is no worse than not training. A model that nearly fits may need a tiny one."""
        for _ in range(FEWEST_TRIALS - 2):
            if self._loss(recipe) < self.trials.untrained_loss or self._is_unchanged(recipe):
                break
            recipe = replace(recipe, rung=recipe.rung - step)
        return recipe

    def _climb(self, recipe: Recipe, directions: Sequence[int] = (-1, 1)) -> Recipe:
        """Move to neighbouring rates while that helps, lower ones first."""
        self._loss(recipe)
        for direction in directions:
            while self._may_try(neighbour := replace(recipe, rung=recipe.rung + direction)):
                if direction < 0 and self._is_unchanged(recipe):
                    break
                is_flat = direction > 0 and self._is_unchanged(recipe) and self._is_unchanged(neighbour)
                if not (is_flat or self._loss(neighbour) < self._loss(recipe)):
                    break
                recipe = neighbour
        alike = (each for each in self.losses if replace(each, rung=recipe.rung) == recipe)
        return min(alike, key=lambda each: (self.losses[each], each.rung))

    def _with_better_statistics(self, fixed: Recipe) -> Recipe:
        """Try moving BatchNorm statistics, and return whichever recipe does better."""
        moving = replace(fixed, batch_norm="update")
        # Statistics that follow the data bear higher rates.
        moving = min(moving, replace(moving, rung=moving.rung + 1), key=self._loss)
        if self._loss(moving) < self._loss(fixed):
            return self._climb(moving)
        return fixed

    def _job_like(self, best: Recipe, wants_longer: bool) -> RunSetup:
        """Turn the best trial into a job: choose its epochs, and adjust the rate for that length."""
        epochs = max(1, round(best.steps / self.budget.steps_per_epoch))
        if self.spec.epochs is not None:
            epochs = self.spec.epochs
        elif wants_longer:
            epochs = min(self.budget.most_epochs, max(2 * epochs, self._usual_epochs()))
        steps = min(epochs * self.budget.steps_per_epoch, self.budget.longest)
        return self.trials.job_for(replace(best, rung=self._rung_for(best, steps / best.steps)), epochs)

    def _usual_epochs(self) -> int:
        """The length of a job that its trials could not exhaust.

        A clip is a costly row, so there are few of them, and the usual epochs may be only a few dozen steps.
        """
        if not self.setup.plan.train.are_clips:
            return USUAL_EPOCHS
        return max(USUAL_EPOCHS, math.ceil(_STEPS_ON_CLIPS / self.budget.steps_per_epoch))

    def _rung_for(self, best: Recipe, times_as_long: float) -> float:
        """Lower the rate for a job that is longer than its trial: it has more chances to diverge, and more time."""
        rung, untrained = best.rung, self.trials.untrained_loss
        slower = self.losses.get(replace(best, rung=rung - 1), math.inf)
        if times_as_long >= _MUCH_LONGER and untrained - slower > _NEARLY * (untrained - self._loss(best)):
            rung -= 1
        return rung - min(_RUNGS_PER_DECADE * math.log10(max(times_as_long, 1)), _MOST_RUNGS_DOWN)

    def _loss(self, recipe: Recipe) -> float:
        """Return a recipe's loss, running its trial if that has not been done."""
        if recipe not in self.losses:
            self.count += 1
            self.budget.spend(recipe.steps)
            self.losses[recipe] = self.trials.loss(recipe)
        return self.losses[recipe]

    def _show(self, step: int, steps: int) -> None:
        self.show(self.count, step, steps)

    def _is_unchanged(self, recipe: Recipe) -> bool:
        """Whether the recipe's loss is about that of the untrained model."""
        untrained = self.trials.untrained_loss
        return abs(self._loss(recipe) - untrained) <= _UNCHANGED * abs(untrained) < math.inf

    def _may_try(self, recipe: Recipe) -> bool:
        """Whether the recipe's loss is known already, or the budget allows its trial."""
        if recipe in self.losses or len(self.losses) < FEWEST_TRIALS:
            return True
        tried = sum(each.steps == recipe.steps for each in self.losses)
        return tried < _MOST_TRIALS_OF_A_LENGTH and self.budget.allows(recipe.steps)


def _is_a_transformer(plan: Plan) -> bool:
    """Whether much of what trains is in matrix products, and not in convolutions. Attention bears only low rates."""
    weights = [plan.weights[name] for name in plan.trained]
    sizes = [math.prod(weight.stored.shape) for weight in weights]
    in_products = [any(use.node.op_type in ("MatMul", "Gemm") for use in weight.uses) for weight in weights]
    return sum(compress(sizes, in_products)) > _SHARE_IN_PRODUCTS * sum(sizes)
