"""Feeds a replica its own rows of each step."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.training.replicas.shares import ReplicaShare
from onnxfit.training.step.batches import Batches, Feeder
from onnxfit.training.team import Team


class SharedFeeder(Feeder):
    """A `Feeder` that reads only this replica's share of each batch."""

    def __init__(self, plan: Plan, team: Team, share_of: Callable[[int], ReplicaShare]) -> None:
        super().__init__(plan)
        self._team, self._share_of = team, share_of

    def most_steps(self, size: int) -> int | None:
        return super().most_steps(len(self._share_of(size).places))

    def batches(self, examples: Examples, rows: Array, following: Array) -> Batches:
        steps, size = rows.shape
        share = self._share_of(size)
        whole_steps = following[: len(following) // size * size].reshape(-1, size)
        following = whole_steps[:, share.places].reshape(-1)
        own = super().batches(examples, rows[:, share.places], following)
        # A step is skipped only if its rows have no weight on any replica.
        counted = self._team.any(np.ones(steps, bool) if own.counted is None else own.counted)
        return replace(own, counted=None if counted.all() else counted, rows_of_all=size)
