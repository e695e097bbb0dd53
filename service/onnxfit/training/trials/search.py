"""Chooses a job's rate, its length and whether BatchNorm's statistics move, by trial runs.

Short trials find the rates that do no harm, and then the best of those. Longer and longer ones follow, for as long as
they do better and the budget lasts. Not training at all is the first candidate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxfit.planning.cost import Cost
from onnxfit.planning.plan import USUAL_EPOCHS
from onnxfit.training import initialisation
from onnxfit.training.trials.runs import Setup
from onnxfit.training.trials.trial import Recipe, Trials, parts_of

# Times are those that `Cost` estimates.
_FREE_SECONDS, _SHARE_OF_THE_JOB = 2.5, 0.25  # the budget
_JOB_SECONDS, _FEWEST_EPOCHS, _MOST_STEPS = 60.0, 3, 4096  # of a job whose length is open
_TRIALS_ALWAYS, _MOST_TRIALS_OF_A_LENGTH = 8, 16
_SHORTEST_TRIAL, _FIRST_TRIAL, _GROWTH, _LONGEST_TRIAL = 4, 32, 4, 2048  # in steps
_ROWS_TO_JUDGE_BY, _FEWEST_JUDGED, _MOST_JUDGED = 250, 64, 2048
_FORWARD_PASS = 1 / 3  # of a step
_UNCHANGED, _WORTH_LONGER = 0.002, 0.03  # shares of the loss
_BY_CHANCE = 6  # over the rows that judge it: the share of the loss that a lucky trial gains
_FITTED, _SOLVED = 0.7, 1e-3  # of the untrained loss
_SURE = 0.03  # a cross-entropy below which a classifier only grows surer
_RUNGS_PER_DECADE, _MOST_RUNGS_DOWN = 0.3, 1.0  # for a job that is longer than its trials


def search(setup: Setup, show: Callable[[int, int, int], None]) -> Setup:
    """The job with everything chosen that was `auto`. Its module is left with the first weights."""
    job = _Search(setup, show).best_job()
    initialisation.start_over(setup.plan, setup.module)
    return job


class _Search:
    def __init__(self, setup: Setup, show: Callable[[int, int, int], None]) -> None:
        plan = setup.plan
        self.setup, self.spec, self.show, self.count = setup, plan.spec, show, 0
        cost = Cost.of(plan.program, plan.train, plan.trained, setup.module)
        size, job_per_epoch = plan.length.rows_per_step, plan.length.steps_per_epoch
        step_seconds = cost.of_step(size)
        self.most_epochs = plan.length.epochs
        if self.spec.epochs is None:
            affordable = int(_JOB_SECONDS / (step_seconds * job_per_epoch))
            self.most_epochs = max(_FEWEST_EPOCHS, min(affordable, max(USUAL_EPOCHS, _MOST_STEPS // job_per_epoch)))
        usual_steps = min(plan.length.steps, self.most_epochs * job_per_epoch)
        self.budget = _FREE_SECONDS / step_seconds + _SHARE_OF_THE_JOB * usual_steps  # in steps

        share, parts = self.budget / _TRIALS_ALWAYS, parts_of(plan)
        folds = min(len(parts), -(-_ROWS_TO_JUDGE_BY // len(parts[0][1].rows)), max(1, int(2 * share / _FIRST_TRIAL)))
        self.judged_rows = int(min(max(share * size / 2, _FEWEST_JUDGED), _MOST_JUDGED))
        self.trials = Trials(setup, parts[:folds], self.judged_rows, self._show)
        self.judging_cost = _FORWARD_PASS * sum(len(held.rows) for _, held in self.trials.parts) / size
        self.per_epoch = self.trials.steps_per_epoch()
        self.longest = min(self.most_epochs * self.per_epoch, self.spec.max_steps or 2**62)
        affordable = int((share - self.judging_cost) / folds)
        self.first_steps = self._rounded(min(max(affordable, _SHORTEST_TRIAL), _FIRST_TRIAL))
        self.losses: dict[Recipe, float] = {}

    def best_job(self) -> Setup:
        untrained, is_open = self.trials.untrained_loss, self.spec.batch_norm == "auto"
        first = Recipe(0, self.first_steps, "fixed" if is_open else self.spec.batch_norm)
        if self.trials.has_nothing_to_learn:
            return self.trials.job_for(replace(first, rung=-math.inf), self.spec.epochs or 1)
        best = self._climb(self._harmless(first))
        if is_open:
            best = self._with_better_statistics(best)
        is_gaining, direction = self._is_worth_more(untrained, self._loss(best)), self._better_side(best)
        has_length = self.spec.epochs is not None
        while (is_gaining or has_length) and (longer := self._longer(best)):
            if self._loss(longer) > self._loss(best):  # it has begun to learn the noise
                direction = -1
            found = self._climb(longer, [direction])
            direction = direction if found != longer else -direction
            is_gaining = self._is_worth_more(self._loss(best), self._loss(found))
            if has_length or self._loss(found) < self._loss(best) - _UNCHANGED * abs(self._loss(best)):
                best = found
        if not self.spec.validation and self._loss(best) > _FITTED * untrained:
            best = self._fitting_own_rows(best)
        return self._job_like(best, is_gaining)

    def _fitting_own_rows(self, recipe: Recipe) -> Recipe:
        """For a job with no validation, whose rows teach little about others: the lowest rate that fits them."""
        train = self.setup.plan.train
        self.trials, self.losses = Trials(self.setup, [(train, train.new)], self.judged_rows, self._show), {}
        while self._loss(recipe) > _FITTED * self.trials.untrained_loss and len(self.losses) < _MOST_TRIALS_OF_A_LENGTH:
            higher = replace(recipe, rung=recipe.rung + 1)
            if not (self._loss(higher) < self._loss(recipe) or self._is_unchanged(higher)):
                break
            recipe = higher
        return min(self.losses, key=lambda each: (self.losses[each], each.rung))

    def _is_worth_more(self, before: float, after: float) -> bool:
        """Whether this gain promises enough for longer trials: more than chance gives, and something left to gain."""
        least = max(_WORTH_LONGER, _BY_CHANCE / sum(len(held.rows) for _, held in self.trials.parts))
        classifies = all(term.classifies for term in self.trials.parts[0][0].terms)
        is_solved = 0 <= after < (_SURE if classifies else _SOLVED * self.trials.untrained_loss)
        return before - after > least * abs(after) and not is_solved

    def _better_side(self, recipe: Recipe) -> int:
        """The way to the neighbouring rate that came closer."""
        return min((-1, 1), key=lambda way: self.losses.get(replace(recipe, rung=recipe.rung + way), math.inf))

    def _harmless(self, recipe: Recipe) -> Recipe:
        """Go down until a trial is no worse than not training. A model that nearly fits may need a tiny rate."""
        for _ in range(_TRIALS_ALWAYS - 2):
            if self._loss(recipe) < self.trials.untrained_loss or self._is_unchanged(recipe):
                break
            recipe = replace(recipe, rung=recipe.rung - 2)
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
        moving = replace(fixed, batch_norm="update")
        # Statistics that follow the data bear higher rates.
        moving = min(moving, replace(moving, rung=moving.rung + 1), key=self._loss)
        return self._climb(moving) if self._loss(moving) < self._loss(fixed) else fixed

    def _longer(self, recipe: Recipe) -> Recipe | None:
        """The next length, if the budget allows a few trials of it."""
        affordable = int((self.budget / 3 - self.judging_cost) / len(self.trials.parts))
        steps = self._rounded(min(_GROWTH * recipe.steps, max(affordable, 1), _LONGEST_TRIAL))
        is_longer = steps >= 2 * recipe.steps or recipe.steps < steps == self.longest
        return replace(recipe, steps=steps) if is_longer else None

    def _job_like(self, best: Recipe, is_gaining: bool) -> Setup:
        epochs = max(1, round(best.steps / self.per_epoch))
        if self.spec.epochs is not None:
            epochs = self.spec.epochs
        elif is_gaining:  # the budget ran out. Folds would each run as long, and have no best epoch to fall back on.
            further = 1 if self.spec.split and self.spec.split.folds else 2
            epochs = min(self.most_epochs, max(further * epochs, USUAL_EPOCHS))
        # A long job has more chances to go wrong than its trial had, and less need to hurry.
        decades = math.log10(max(min(epochs * self.per_epoch, self.longest) / best.steps, 1))
        rung = best.rung - min(_RUNGS_PER_DECADE * decades, _MOST_RUNGS_DOWN)
        return self.trials.job_for(replace(best, rung=rung), epochs)

    def _loss(self, recipe: Recipe) -> float:
        if recipe not in self.losses:
            self.budget, self.count = self.budget - self._cost(recipe), self.count + 1
            self.losses[recipe] = self.trials.loss(recipe)
        return self.losses[recipe]

    def _show(self, step: int, steps: int) -> None:
        self.show(self.count, step, steps)

    def _is_unchanged(self, recipe: Recipe) -> bool:
        untrained = self.trials.untrained_loss
        return abs(self._loss(recipe) - untrained) <= _UNCHANGED * abs(untrained) < math.inf

    def _may_try(self, recipe: Recipe) -> bool:
        if recipe in self.losses or len(self.losses) < _TRIALS_ALWAYS:
            return True
        tried = sum(each.steps == recipe.steps for each in self.losses)
        return tried < _MOST_TRIALS_OF_A_LENGTH and self._cost(recipe) <= self.budget

    def _cost(self, recipe: Recipe) -> float:
        return recipe.steps * len(self.trials.parts) + self.judging_cost

    def _rounded(self, steps: int) -> int:
        """To whole epochs, which is what a job's length can be."""
        return min(steps if steps < self.per_epoch else round(steps / self.per_epoch) * self.per_epoch, self.longest)
