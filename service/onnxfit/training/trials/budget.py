"""How much a job may spend on trials, and how long it may grow. Times are those that `Cost` estimates."""

from onnxfit.planning.cost import Cost
from onnxfit.planning.length import USUAL_EPOCHS, Length
from onnxfit.planning.plan import Plan
from onnxfit.training.trials.trial import Part

_FREE_SECONDS, _SHARE_OF_THE_JOB = 2.5, 0.25
_JOB_SECONDS, _FEWEST_EPOCHS, _MOST_STEPS = 60.0, 3, 4096  # of a job whose length is open
FEWEST_TRIALS = 8  # that the first length is sized for, and that any job may run
_TRIALS_OF_A_LATER_LENGTH = 3
_SHORTEST_TRIAL, _FIRST_TRIAL, _GROWTH, _LONGEST_TRIAL = 4, 32, 4, 2048  # in steps
_ROWS_TO_JUDGE_BY, _FEWEST_JUDGED, _MOST_JUDGED = 250, 64, 2048
_FORWARD_PASS = 1 / 3  # of a step


class Budget:
    """It counts in steps."""

    def __init__(self, plan: Plan, cost: Cost, parts: list[Part]) -> None:
        size, job_per_epoch = plan.length.rows_per_step, plan.length.steps_per_epoch
        step_seconds = cost.of_step(size)
        self.most_epochs = plan.length.epochs
        if plan.spec.epochs is None:
            affordable = int(_JOB_SECONDS / (step_seconds * job_per_epoch))
            useful = max(USUAL_EPOCHS, _MOST_STEPS // job_per_epoch)
            self.most_epochs = max(_FEWEST_EPOCHS, min(affordable, useful))
        usual_steps = min(plan.length.steps, self.most_epochs * job_per_epoch)
        self._left = _FREE_SECONDS / step_seconds + _SHARE_OF_THE_JOB * usual_steps

        # Few rows need several folds to judge a trial by, but not at the price of trials too short to say anything.
        share = self._left / FEWEST_TRIALS
        train, held = parts[0]
        folds_needed = -(-_ROWS_TO_JUDGE_BY // len(held.rows))
        folds_affordable = max(1, int(2 * share / _FIRST_TRIAL))
        self.parts = parts[: min(folds_needed, folds_affordable)]
        self.judged_rows = int(min(max(share * size / 2, _FEWEST_JUDGED), _MOST_JUDGED))
        self._judging = _FORWARD_PASS * sum(min(len(held.rows), self.judged_rows) for _, held in self.parts) / size

        self.steps_per_epoch = Length.of(plan.spec, train.rows_per_epoch).steps_per_epoch
        self.longest = min(self.most_epochs * self.steps_per_epoch, plan.spec.max_steps or 2**62)
        self.first_steps = self._rounded(min(max(self._steps_for(share), _SHORTEST_TRIAL), _FIRST_TRIAL))

    def allows(self, steps: int) -> bool:
        """Whether there is enough left for a trial of this length."""
        return steps <= self._steps_for(self._left)

    def spend(self, steps: int) -> None:
        self._left -= steps * len(self.parts) + self._judging

    def longer(self, steps: int) -> int | None:
        """The length to try after this one, if there is enough left for a few trials that are really longer."""
        affordable = max(self._steps_for(self._left / _TRIALS_OF_A_LATER_LENGTH), 1)
        longer = self._rounded(min(_GROWTH * steps, affordable, _LONGEST_TRIAL))
        return longer if longer >= 2 * steps or steps < longer == self.longest else None

    def _steps_for(self, share: float) -> int:
        return int((share - self._judging) / len(self.parts))

    def _rounded(self, steps: int) -> int:
        """To whole epochs, which is what a job's length can be."""
        per_epoch = self.steps_per_epoch
        return min(steps if steps < per_epoch else round(steps / per_epoch) * per_epoch, self.longest)
