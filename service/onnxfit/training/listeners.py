"""The events by which the trainer reports its progress."""

from dataclasses import dataclass

from onnxfit.graph.stored import Array


@dataclass(frozen=True)
class StepsDone:
    """One or more steps of an epoch have been taken. Fast steps are reported together, each with its own values."""

    epoch: int
    steps: Array  # their numbers, from 1; without those that were skipped, so perhaps none
    values: dict[str, Array]  # by curve, an entry for each step


@dataclass(frozen=True)
class EpochDone:
    """An epoch has ended, at this step."""

    epoch: int
    step: int
    values: dict[str, float]  # by curve


class Listener:
    """Receives a trainer's events. Override the methods that you need."""

    def on_steps(self, event: StepsDone) -> None:
        """Called after the steps' updates have been made."""

    def on_epoch(self, event: EpochDone) -> None:
        """Called when an epoch has ended, after its validation if one was due."""

    def on_pause(self) -> None:
        """Called between steps, after all other events. The trainer's state is consistent, and may be saved."""
