"""Notices that training has diverged or collapsed, goes back to earlier weights, and lowers the rate."""

import math
from dataclasses import dataclass

from onnxfit.planning.plan import Plan
from onnxfit.training.early_stopping import Snapshot
from onnxfit.training.evaluation.scoring import ScoreSummary
from onnxfit.training.execution.engine import Engine
from onnxfit.training.rare_objects import sample_with_objects

_CHECKS = 20  # in a job
_FEWEST_STEPS_BETWEEN = 32
_SHARE_CHECKED = 1 / 8  # of the rows that are trained on between two checks
_FEWEST_ROWS, _MOST_ROWS = 32, 1024
_ANNOTATED_IMAGES = 8  # each has many labels, and is slow to score
# A model that had some skill has collapsed when only this share of it is left. Any other has when its loss triples.
_SOME_SKILL, _SKILL_LEFT = 0.1, 0.25
_RISE = 3
_BACK_OFF = 0.3  # the factor on the rate
_MOST_BACK_OFFS = 12


@dataclass
class GuardState:
    """What the guard remembers between checks. Checkpoints store these fields by name."""

    factor: float = 1.0  # of the rate
    back_offs: int = 0
    first_step: int | None = None  # at which it first backed off
    best_loss: float = math.inf
    best_skill: float = math.nan
    is_suspicious: bool = False  # the last check failed. A loss may spike and recover, so it takes two in a row.
    checked_at: int | None = None  # the step of the last check
    is_noted: bool = True  # whether the best scores are those of the weights that it last went back to


class DivergenceGuard:
    """Watches the training loss, and rolls back and lowers the rate when it goes wrong.

    It scores the same few training rows at fixed steps, so a resumed job backs off exactly where an uninterrupted one
    would.
    """

    def __init__(self, plan: Plan, engine: Engine, snapshot: Snapshot, takes_snapshots: bool) -> None:
        """Without `takes_snapshots`, it rolls back to the snapshots that early stopping takes."""
        self._engine, self._snapshot, self._takes_snapshots = engine, snapshot, takes_snapshots
        self._steps = plan.length.steps
        self._every = max(_FEWEST_STEPS_BETWEEN, -(-self._steps // _CHECKS))
        if plan.train.are_annotated:  # on empty images, a model that finds nothing would look best
            self._rows = sample_with_objects(plan.train, _ANNOTATED_IMAGES, plan.spec.seed)
        else:
            rows = min(int(self._every * plan.length.rows_per_step * _SHARE_CHECKED), _MOST_ROWS)
            self._rows = plan.train.sample(max(rows, _FEWEST_ROWS), plan.spec.seed)
        self.state = GuardState()

    def record_baseline(self) -> None:
        """Score the current weights, as the best so far."""
        self._record_best(self._engine.summary(self._rows))
        self.state.is_noted = True

    def next_check(self, steps_done: int) -> int:
        """Return the step of the first check after this one."""
        return min(self._steps, (steps_done // self._every + 1) * self._every)

    def checks_at(self, steps_done: int) -> bool:
        """Whether a check follows this step."""
        return steps_done == self.next_check(steps_done - 1)

    def recover(self, steps_done: int, diverged: bool) -> bool:
        """Run a check if one is due, and back off if needed. Returns False if the loss has diverged once too often.

        After it was stopped, or has returned, another call at the same step does only what is left.
        """
        if not self.state.is_noted:
            self.record_baseline()
        if not diverged:
            is_due = steps_done != self.state.checked_at and self.checks_at(steps_done)
            if not is_due or self._passes_check(steps_done):
                return True
        if self.state.back_offs == _MOST_BACK_OFFS:
            return not diverged
        self._back_off(steps_done)
        return True

    def warning(self) -> str | None:
        """Return the warning for the user, if the guard has backed off."""
        if self.state.first_step is None:
            return None
        return (
            f"Training diverged or collapsed at step {self.state.first_step:,}, so it went back to earlier weights "
            "and continued at a lower rate. The curve `learning_rate` shows each such drop."
        )

    def _passes_check(self, steps_done: int) -> bool:
        """Score the weights. Returns False after two collapsed scores in a row, or one at the job's last step."""
        state = self.state
        summary = self._engine.summary(self._rows)
        state.checked_at = steps_done
        if summary.loss < state.best_loss:
            self._record_best(summary)
            if self._takes_snapshots:
                self._snapshot.take()
        was_suspicious = state.is_suspicious
        state.is_suspicious = self._has_collapsed(summary)
        return not (state.is_suspicious and (was_suspicious or steps_done == self._steps))

    def _has_collapsed(self, summary: ScoreSummary) -> bool:
        """Whether the scores are far worse than the best ones. The comparisons are negated so that NaN counts too."""
        state = self.state
        if state.best_skill >= _SOME_SKILL:  # near a perfect fit, the loss may multiply by chance
            return not summary.skill >= _SKILL_LEFT * state.best_skill
        return not summary.loss <= state.best_loss + (_RISE - 1) * abs(state.best_loss)

    def _back_off(self, steps_done: int) -> None:
        state = self.state
        self._snapshot.restore()
        self._engine.step.forget()  # the optimizer's momentum points the way that went wrong
        state.factor *= _BACK_OFF
        state.back_offs += 1
        state.is_suspicious = False
        state.first_step = state.first_step or steps_done
        state.checked_at = steps_done
        state.is_noted = False  # in case the scoring below is stopped
        self.record_baseline()

    def _record_best(self, summary: ScoreSummary) -> None:
        self.state.best_loss = summary.loss if math.isfinite(summary.loss) else math.inf
        self.state.best_skill = summary.skill
