"""Lets a loss whose rows affect each other see all the rows of a step, in the memory of one batch.

The method is gradient caching. A first pass takes each piece's outputs, and keeps no graph. The loss is computed on all
of them, with its gradient for those outputs. A second pass then carries that gradient back to the weights, piece by
piece. The last piece keeps its graph from the first pass, so replicas without accumulation run the model only once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnxfit.losses.base import Count
from onnxfit.planning.plan import Plan
from onnxfit.runtime.sparse import SparseTable
from onnxfit.training.objective.objective import Compared, Objective
from onnxfit.training.step.pieces import Piece, PieceLosses


class _Bookmark(NamedTuple):
    """All that a pass reads and also changes. With it, a second pass gives the outputs of the first."""

    statistics: dict[str, Tensor]  # copies, which the second pass may move
    draws: list[tuple[torch.Generator, Tensor]]

    def rewind_draws(self) -> None:
        for generator, state in self.draws:
            generator.set_state(state)


class _WholeLoss(NamedTuple):
    """A loss on all the rows of a step, and its gradient for their outputs."""

    value: Tensor
    gradient: Tensor

    def share(self, piece: Piece, output: Tensor) -> Tensor:
        """Return the piece's part of the value, as a number whose gradient for `output` is that of the whole loss."""
        linear = (output * self.gradient[piece.places]).sum()
        return (linear - linear.detach()) + self.value * (piece.rows / len(self.gradient))


class Coupling:
    """Computes the losses of a step in several pieces, for a job in which some loss `couples_rows`."""

    def __init__(self, plan: Plan, objective: Objective) -> None:
        self._objective = objective
        self._coupled = [index for index, term in enumerate(plan.train.terms) if term.couples_rows]
        self._statistics = [name for names in plan.statistics.values() for name in names]
        self._draws = objective.network.module.draws_random_numbers
        # A trace, a tape and a CUDA graph repeat only calls on tensors, and setting a generator back is none.
        self.why_not_recordable: str | None = None
        if self._draws and plan.length.rows_per_step > plan.spec.batch_size:
            self.why_not_recordable = "with `accumulation`, this loss needs each batch's random draws twice"

    def losses(
        self,
        pieces: Sequence[Piece],
        rows: int,
        weights: Mapping[str, Tensor],
        counts: list[Count],
        new_tables: Callable[[], dict[str, SparseTable]],
    ) -> Iterator[PieceLosses]:
        """Yield each piece's losses, the last piece's first. `rows` are the step's, on all replicas.

        The caller runs each backward pass before it asks for the next piece, so only one graph is held at a time.
        """
        objective = self._objective
        *earlier, last = pieces
        bookmarks, by_piece = [], []
        for piece in earlier:
            bookmarks.append(self._bookmark(weights))
            by_piece.append(self._first_pass(piece, weights))

        wholes: dict[int, _WholeLoss] = {}
        for piece, bookmark in [(last, None), *zip(earlier, bookmarks, strict=True)]:
            batch, tables = objective.examples.batch(piece.flat_batch), new_tables()
            used: dict[str, Any] = {**weights, **tables}
            at_start = objective.outputs_at_start(batch, used)
            if bookmark:
                bookmark.rewind_draws()
                used |= bookmark.statistics
            with piece.running():
                compared = objective.compared(batch, used)
            if piece is last:
                wholes = self._whole_losses(pieces, rows, [*by_piece, self._detached(compared)])
            shares = {index: whole.share(piece, compared[index][0]) for index, whole in wholes.items()}
            yield PieceLosses(piece, objective.values_from(batch, compared, at_start, counts, shares), tables)

    def _bookmark(self, weights: Mapping[str, Tensor]) -> _Bookmark:
        device, generators = self._objective.device, []
        if self._draws:
            generators.append(torch.default_generator)
            if device.type == "cuda":
                generators.append(torch.cuda.default_generators[device.index])
        statistics = {name: weights[name].clone() for name in self._statistics}
        return _Bookmark(statistics, [(generator, generator.get_state()) for generator in generators])

    @torch.no_grad()
    def _first_pass(self, piece: Piece, weights: Mapping[str, Tensor]) -> dict[int, Compared]:
        with piece.running():
            return self._detached(self._objective.compared(self._objective.examples.batch(piece.flat_batch), weights))

    def _detached(self, compared: list[Compared]) -> dict[int, Compared]:
        """Keep what the coupled losses compare. An output is copied, since it may be a view of a far larger value."""
        return {index: (compared[index][0].detach().clone(), compared[index][1]) for index in self._coupled}

    def _whole_losses(
        self, pieces: Sequence[Piece], rows: int, by_piece: list[dict[int, Compared]]
    ) -> dict[int, _WholeLoss]:
        """Compute each coupled loss as one process would on one batch. Every replica does the same."""
        examples = self._objective.examples
        row_weights = _of_all_rows(pieces, rows, [examples.batch(piece.flat_batch).weights for piece in pieces])
        wholes = {}
        for index in self._coupled:
            loss = self._objective.losses[index]
            output = _of_all_rows(pieces, rows, [compared[index][0] for compared in by_piece])
            target = _of_all_rows(pieces, rows, [compared[index][1] for compared in by_piece])
            assert output is not None
            output = output.detach().requires_grad_()
            value = loss.value(output, target, row_weights, loss.count(target, row_weights, rows))
            (gradient,) = torch.autograd.grad(value, output)
            wholes[index] = _WholeLoss(value.detach(), gradient)
        return wholes


def _of_all_rows(pieces: Sequence[Piece], rows: int, parts: Sequence[Tensor | None]) -> Tensor | None:
    """Join a tensor of each piece with those of the other replicas, in the order of the step's rows."""
    if parts[0] is None:
        return None
    joined = parts[0].new_zeros((rows, *parts[0].shape[1:]))
    for piece, part in zip(pieces, parts, strict=True):
        if part is not None and not piece.is_stand_in:
            joined[piece.places] = part
    # Each row is zero on all replicas but one, so a sum gathers them. Unlike a gather, it can be part of a trace.
    shared = pieces[0].shared
    return shared.sums.over_replicas(joined) if shared else joined
