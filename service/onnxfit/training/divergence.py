"""Notices that training has diverged or collapsed, goes back to earlier weights, and lowers the rate."""

import math
from dataclasses import dataclass

from onnxfit.planning.plan import Plan
from onnxfit.training.early_stopping import Snapshot
from onnxfit.training.evaluation.scoring import Summary
from onnxfit.training.execution.engine import Engine

_CHECKS, _FEWEST_STEPS_BETWEEN = 20, 32
_SHARE_CHECKED, _FEWEST_ROWS, _MOST_ROWS = 1 / 8, 32, 1024  # of the rows that are trained on between two checks
_SOME_SKILL, _SKILL_LEFT, _RISE = 0.1, 0.25, 3
_BACK_OFF, _MOST_BACK_OFFS = 0.3, 12


@dataclass
class GuardState:
    factor: float = 1.0  # of the rate
    back_offs: int = 0
    first_step: int | None = None  # at which it backed off
    best_loss: float = math.inf
    best_skill: float = math.nan
    is_suspicious: bool = False  # the last check failed. A loss may spike and recover, so it takes two in a row.
    checked_at: int | None = None  # the step of the last check
    is_noted: bool = True  # whether the best scores are those of the weights that it last went back to


class DivergenceGuard:
    """It measures the same few training rows at fixed steps, so that a resumed job backs off where another would."""

    def __init__(self, plan: Plan, engine: Engine, snapshot: Snapshot, takes_snapshots: bool) -> None:
        """Unless it `takes_snapshots`, it goes back to those that early stopping takes."""
        self._engine, self._snapshot, self._takes_snapshots = engine, snapshot, takes_snapshots
        self._steps = plan.length.steps
        self._every = max(_FEWEST_STEPS_BETWEEN, -(-self._steps // _CHECKS))
        rows = min(int(self._every * plan.length.rows_per_step * _SHARE_CHECKED), _MOST_ROWS)
        self._rows = plan.train.sample(max(rows, _FEWEST_ROWS), plan.spec.seed)
        self.state = GuardState()

    def note_the_start(self) -> None:
        self._note(self._engine.summary(self._rows))
        self.state.is_noted = True

    def next_check(self, steps_done: int) -> int:
        return min(self._steps, (steps_done // self._every + 1) * self._every)

    def recover(self, steps_done: int, diverged: bool) -> bool:
        """Check if that is due, and back off if need be. False if the loss has diverged once too often.

        After it was stopped, or has returned, another call at the same step does only what is left.
        """
        state = self.state
        if not state.is_noted:
            self.note_the_start()
        if not diverged and (steps_done == state.checked_at or steps_done != self.next_check(steps_done - 1)):
            return True
        if not diverged:
            found = self._engine.summary(self._rows)
            state.checked_at = steps_done
            if found.loss < state.best_loss:
                self._note(found)
                if self._takes_snapshots:
                    self._snapshot.take()
            was_suspicious, state.is_suspicious = state.is_suspicious, self._has_collapsed(found)
            if not (state.is_suspicious and (was_suspicious or steps_done == self._steps)):
                return True
        if state.back_offs == _MOST_BACK_OFFS:
            return not diverged
        self._back_off(steps_done)
        return True

    def account(self) -> str | None:
        """What the user is told, once it has backed off."""
        if self.state.first_step is None:
            return None
        return (
            f"Training diverged or collapsed at step {self.state.first_step:,}, so it went back to earlier weights "
            "and on at a lower rate. The curve `learning_rate` shows each such fall."
        )

    def _has_collapsed(self, found: Summary) -> bool:
        """Near a perfect fit the loss may multiply by chance, so the skill counts, where there is any."""
        state = self.state
        if state.best_skill >= _SOME_SKILL:
            return not found.skill >= _SKILL_LEFT * state.best_skill
        return not found.loss <= state.best_loss + (_RISE - 1) * abs(state.best_loss)

    def _back_off(self, steps_done: int) -> None:
        state = self.state
        self._snapshot.restore()
        self._engine.step.forget()  # the optimizer's momentum points the way that went wrong
        state.factor, state.back_offs, state.is_suspicious = state.factor * _BACK_OFF, state.back_offs + 1, False
        state.first_step = state.first_step or steps_done
        state.checked_at, state.is_noted = steps_done, False
        self.note_the_start()

    def _note(self, found: Summary) -> None:
        self.state.best_loss = found.loss if math.isfinite(found.loss) else math.inf
        self.state.best_skill = found.skill
