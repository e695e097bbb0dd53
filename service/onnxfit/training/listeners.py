"""How the trainer tells others of its progress."""

from dataclasses import dataclass

from onnxfit.graph.stored import Array


@dataclass(frozen=True)
class StepsDone:
    """One or more steps of an epoch. Fast steps are told of together, each with its own values."""

    epoch: int
    steps: Array  # their numbers, from 1; without those that were skipped, so perhaps none
    values: dict[str, Array]  # by curve, an entry for each step


@dataclass(frozen=True)
class EpochDone:
    epoch: int
    step: int
    values: dict[str, float]  # by curve


class Listener:
    """Override what you need."""

    def on_steps(self, event: StepsDone) -> None:
        """The steps' updates have been made."""

    def on_epoch(self, event: EpochDone) -> None:
        """The epoch has ended, and has been validated if that was due."""

    def on_pause(self) -> None:
        """Between steps, with all events told: the trainer's state is whole, and may be saved."""
