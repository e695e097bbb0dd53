"""How much a job may spend on trials, and how long it may grow. Times are those that `Cost` estimates."""

from onnxfit.planning.cost import Cost
from onnxfit.planning.length import FEWEST_EPOCHS, USUAL_EPOCHS, Length
from onnxfit.planning.plan import Plan
from onnxfit.training.trials.trial import TrialSplit

# Trials may take this long, plus this share of the job's own steps.
_FREE_SECONDS, _SHARE_OF_THE_JOB = 2.5, 0.25
_JOB_SECONDS, _MOST_STEPS = 60.0, 4096  # of a job whose length is open
FEWEST_TRIALS = 8  # that the first length is sized for, and that any job may run
_TRIALS_OF_A_LATER_LENGTH = 3
_SHORTEST_TRIAL, _FIRST_TRIAL, _GROWTH, _LONGEST_TRIAL = 4, 32, 4, 2048  # in steps
_ROWS_TO_SCORE, _FEWEST_SCORED, _MOST_SCORED = 250, 64, 2048
_FORWARD_PASS = 1 / 3  # of a step


class TrialBudget:
    """Counts down the steps that trials may still take, and chooses their lengths."""

    def __init__(self, plan: Plan, cost: Cost, parts: list[TrialSplit]) -> None:
        size, job_per_epoch = plan.length.rows_per_step, plan.length.steps_per_epoch
        step_seconds = cost.of_step(size)
        self.most_epochs = plan.length.epochs
        if plan.spec.epochs is None:
            affordable = int(_JOB_SECONDS / (step_seconds * job_per_epoch))
            useful = max(USUAL_EPOCHS, _MOST_STEPS // job_per_epoch)
            self.most_epochs = max(FEWEST_EPOCHS, min(affordable, useful))
        usual_steps = min(plan.length.steps, self.most_epochs * job_per_epoch)
        self._left = _FREE_SECONDS / step_seconds + _SHARE_OF_THE_JOB * usual_steps

        # Few rows need several folds to score a trial on, but not at the price of trials too short to say anything.
        share = self._left / FEWEST_TRIALS
        train, held = parts[0]
        folds_needed = -(-_ROWS_TO_SCORE // len(held.rows))
        folds_affordable = max(1, int(2 * share / _FIRST_TRIAL))
        self.parts = parts[: min(folds_needed, folds_affordable)]
        self.judged_rows = int(min(max(share * size / 2, _FEWEST_SCORED), _MOST_SCORED))
        self._scoring_cost = _FORWARD_PASS * sum(min(len(held.rows), self.judged_rows) for _, held in self.parts) / size

        self.steps_per_epoch = Length.of(plan.spec, train.rows_per_epoch).steps_per_epoch
        self.longest = min(self.most_epochs * self.steps_per_epoch, plan.spec.max_steps or 2**62)
        self.first_steps = self._rounded(min(max(self._steps_for(share), _SHORTEST_TRIAL), _FIRST_TRIAL))

    def allows(self, steps: int) -> bool:
        """Whether there is enough left for a trial of this length."""
        return steps <= self._steps_for(self._left)

    def spend(self, steps: int) -> None:
        """Charge for a trial of this length, on every fold and with its scoring."""
        self._left -= steps * len(self.parts) + self._scoring_cost

    def longer(self, steps: int) -> int | None:
        """Return the length to try after this one, or None unless a few clearly longer trials are affordable."""
        affordable = max(self._steps_for(self._left / _TRIALS_OF_A_LATER_LENGTH), 1)
        longer = self._rounded(min(_GROWTH * steps, affordable, _LONGEST_TRIAL))
        if longer >= 2 * steps or steps < longer == self.longest:
            return longer
        return None

    def _steps_for(self, share: float) -> int:
        """Return the length of the trial that this many steps of the budget pay for."""
        return int((share - self._scoring_cost) / len(self.parts))

    def _rounded(self, steps: int) -> int:
        """Round a length of an epoch or more to whole epochs, since a job's length is in epochs."""
        per_epoch = self.steps_per_epoch
        if steps >= per_epoch:
            steps = round(steps / per_epoch) * per_epoch
        return min(steps, self.longest)
