"""Finds the images that show an object, for data in which most show none, as in the inspection of parts.

On such data a model that finds nothing has a low loss, and most batches teach it nothing else.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.random_streams import Stream, generator
from onnxfit.system import liveness

_SHARE_WITH_OBJECTS = 1 / 3  # of an oversampled epoch
_MOST_COPIES = 16  # of an image in an epoch
_IMAGES_TO_ESTIMATE_FROM, _IMAGES_TO_CHOOSE_FROM = 64, 2048


def sample_with_objects(examples: Examples, most: int, seed: int) -> Examples:
    """Draw at most `most` images that show an object, or any images if it finds no such one."""
    shuffled = generator(seed, Stream.MEASURED_ROWS).permutation(examples.rows)
    chosen = list(islice(_rows_with_objects(examples, shuffled[:_IMAGES_TO_CHOOSE_FROM]), most))
    return replace(examples, rows=np.sort(chosen or shuffled[:most]))


class Oversampler:
    """Repeats the images that show an object in place of empty ones, so that an epoch keeps its length."""

    def __init__(self, examples: Examples, seed: int) -> None:
        self._examples, self._seed = examples, seed

    def oversample(self, rows: Array, epoch: int) -> Array:
        """Return an epoch's rows with enough objects. Each epoch leaves out other empty images."""
        shows_an_object = np.isin(rows, self._rare_rows)
        count = int(shows_an_object.sum())
        copies = min(round(_SHARE_WITH_OBJECTS * len(rows)), _MOST_COPIES * count) - count
        if copies <= 0:
            return rows
        random = generator(self._seed, Stream.OVERSAMPLING, epoch)
        places = random.choice(np.flatnonzero(~shows_an_object), copies, replace=False)
        oversampled = rows.copy()
        oversampled[places] = np.resize(random.permutation(rows[shows_an_object]), copies)
        return oversampled

    @cached_property
    def _rare_rows(self) -> list[int]:
        """The rows that show an object. It is empty where a sample says they are common, as masks are slow to read."""
        sample = self._examples.sample(_IMAGES_TO_ESTIMATE_FROM, self._seed).rows
        if len(list(_rows_with_objects(self._examples, sample))) > len(sample) / 2:
            return []
        return list(_rows_with_objects(self._examples, self._examples.rows))


def _rows_with_objects(examples: Examples, rows: Array) -> Iterator[int]:
    for row in rows.tolist():
        liveness.tick()
        one = np.array([row])
        if any(term.shows_an_object(term.target.take(examples.dataset, one)) for term in examples.terms if term.target):
            yield row
