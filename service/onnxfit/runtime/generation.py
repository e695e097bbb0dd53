"""Generates text from a decoder's file in onnxruntime, always taking the likeliest token."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnxfit.data.binding import Source, bind
from onnxfit.data.casts import numpy_dtype
from onnxfit.data.columns import ColumnDataset
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of
from onnxfit.graph.stored import Array
from onnxfit.graph.tokens import longest_sequence, token_inputs
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.spec import Constant
from onnxfit.system import liveness
from onnxfit.transformer_names import POSITION_IDS, USE_CACHE_BRANCH, cache_outputs


class GreedyDecoder:
    """Continues prompts token by token, with the model's cache if it has one.

    `scores` is the output with a score for each token of the vocabulary. `sources` has any constant inputs.
    """

    def __init__(self, model: OnnxFile, scores: str, sources: Mapping[str, Source]) -> None:
        tokens = token_inputs(model)
        assert tokens is not None
        self._tokens, self._scores = tokens, scores
        self._longest = tokens.fixed_length or longest_sequence(model.program)
        model = model.with_its_cache()
        inputs = inputs_of(model)
        self._types = {info.name: numpy_dtype(info.dtype) for info in inputs}
        constants = {name: source for name, source in sources.items() if isinstance(source, Constant)}
        self._constants = bind(inputs, constants, ColumnDataset({})).constants
        self._renewed = {} if tokens.fixed_length else cache_outputs(self._types, model.program.graph.outputs)
        self._runner = reference_runner_for(model, [scores, *self._renewed.values()])

    @property
    def has_a_cache(self) -> bool:
        return bool(self._renewed)

    def continued(self, prompts: Sequence[list[int]], stops: Collection[int], most: int) -> list[list[int]]:
        """Return up to `most` tokens after each prompt. They end with the first that is among `stops`.

        A pass costs little more for several rows than for one, but exporters disagree on how such rows are padded. So
        all rows advance together from the shortest prompt's end, and a longer one is fed its own tokens meanwhile.
        """
        rows = [list(prompt) for prompt in prompts]
        answers: list[list[int]] = [[] for _ in prompts]
        unfinished = set(range(len(rows)))
        start, end = 0, min(map(len, rows))
        cache: dict[str, Array] = {}
        while unfinished and end < (self._longest or np.inf):
            liveness.tick()
            results = self._runner.run(self._feeds(np.array([row[start:end] for row in rows]), start) | cache)
            likeliest = results[self._scores][:, end - start - 1].argmax(axis=-1).tolist()
            for place, (row, token) in enumerate(zip(rows, likeliest, strict=True)):
                if len(row) > end:
                    continue
                row.append(token)
                if place in unfinished:
                    answers[place].append(token)
                    if token in stops or len(answers[place]) == most:
                        unfinished.remove(place)
            cache = {name: results[output] for name, output in self._renewed.items()}
            start, end = end if cache else 0, end + 1
        return answers

    def _feeds(self, ids: Array, earlier: int) -> dict[str, Array]:
        """Make the inputs for tokens that follow so many `earlier` ones. The cache among them is empty."""
        tokens, (rows, count) = self._tokens, ids.shape
        padding = ((0, 0), (0, (tokens.fixed_length or count) - count))
        ids = np.pad(ids, padding)
        given = {tokens.ids.name: ids, POSITION_IDS: np.tile(earlier + np.arange(ids.shape[1]), (rows, 1))}
        if tokens.mask:
            given[tokens.mask.name] = np.pad(np.ones((rows, earlier + count)), padding)
        if tokens.types:
            given[tokens.types.name] = np.zeros_like(ids)
        feeds = {name: values.astype(self._types[name]) for name, values in given.items() if name in self._types}
        feeds |= {name: feed.for_rows(rows) for name, feed in self._constants.items()}
        if earlier and USE_CACHE_BRANCH in feeds:
            feeds[USE_CACHE_BRANCH] = np.ones_like(feeds[USE_CACHE_BRANCH])
        return feeds
