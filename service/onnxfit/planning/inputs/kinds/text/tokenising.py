"""Turns rows of tokens into the columns that a model's token inputs take, whatever text they came from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxfit.data.binding import Source, column_like, columns_of
from onnxfit.data.casts import numpy_dtype
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Column
from onnxfit.data.token_rows import TokenColumn, TokenRow, TokenSequences, write_tokens
from onnxfit.data.tokens import Tokenizer
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.tokens import longest_sequence, table_rows, token_inputs
from onnxfit.planning.inputs.kept import kept_file
from onnxfit.planning.inputs.kinds.base import Preparation, Prepared
from onnxfit.planning.inputs.kinds.text.choice import given_source
from onnxfit.schemas.companions import TOKENIZER
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Tokenised
from onnxfit.targets.labels import IGNORED
from onnxfit.transformer_names import ATTENTION_MASK, is_decoder


class Tokenising:
    """A job's tokenizer, with the inputs of its model that take the tokens."""

    def __init__(self, column: str, job: Preparation) -> None:
        """`column` is the one that is to be tokenised, for the refusal if that cannot be done."""
        self._job, self._model = job, job.model
        if (inputs := token_inputs(job.model)) is None:
            raise InvalidSpec(
                f"`preprocess` tokenises {column!r}, but none of the model's inputs "
                f"({listed(job.model.program.graph.inputs)}) is called `input_ids` or is its only row of integers. A "
                "string input takes the text as it is.",
                "type_mismatch",
            )
        if TOKENIZER not in job.files:
            raise InvalidSpec(
                f"Column {column!r} holds text, and the input {inputs.ids.name!r} takes tokens, but the model has no "
                "tokenizer. Upload the model again with one: with curl, add -F tokenizer=@tokenizer.json.",
                "no_tokenizer",
            )
        self.inputs, self.tokenizer = inputs, Tokenizer(job.files[TOKENIZER])

    def max_length(self, asked: int | None, is_pair: bool = False, usual: int | None = None) -> int | None:
        """Choose the length in tokens at which rows are cut. None if nothing limits it.

        `usual` takes the place of the length that the tokenizer's file gives.
        """
        fixed, configured = self.inputs.fixed_length, self._model.configs.text.max_length
        most = fixed or longest_sequence(self._model.program)
        if most and asked and asked > most:
            raise InvalidSpec(f"`max_length` is {asked}, but the model takes at most {most} tokens.")
        limits = (usual, configured, most) if usual else (configured or self.tokenizer.max_length, most)
        length = asked or fixed or min(filter(None, limits), default=None)
        if length and length < (least := self.tokenizer.shortest(is_pair)):
            detail = f"A `max_length` of {length} leaves no room for text. With special tokens, it takes {least}."
            raise InvalidSpec(detail)
        return length

    def sequences(self, key: list[object], rows: Callable[[], Iterable[list[TokenRow]]]) -> TokenSequences:
        """Tokenise all rows. That is done once, at the job's submission, and its attempts read the kept file.

        `key` holds all settings that the tokens depend on, and `rows` makes them in chunks.
        """
        job = self._job
        key = ["tokens", job.dataset_id, *key]
        return TokenSequences.read(kept_file(key, job.files, job.scratch, lambda path: write_tokens(path, rows())))

    def of_texts(self, dataset: ColumnDataset, texts: list[str], max_length: int | None) -> TokenSequences:
        """Tokenise one column of text, or a pair."""
        columns = [dataset.columns[name] for name in texts]
        return self.sequences([texts, max_length], lambda: self.tokenizer.rows_of(columns, max_length))

    def width(self, *all_sequences: TokenSequences) -> int:
        """The length that rows are padded to."""
        fixed, padded = self.inputs.fixed_length, self.tokenizer.padded_length
        width = fixed or max(int(sequences.lengths.max()) for sequences in all_sequences)
        # A model that sees the padding must be padded as its callers pad it, and the tokenizer's file tells how.
        if self._sees_the_padding and padded and not fixed:
            return max(width, min(padded, longest_sequence(self._model.program) or padded))
        return width

    def columns(self, sequences: TokenSequences, width: int) -> dict[str, TokenColumn]:
        """Make a column for each of the model's token inputs, called like it."""
        self._check_tables(sequences, width)
        inputs, tokenizer, made = self.inputs, self.tokenizer, {}
        if not inputs.mask:  # `next_token` needs a mask to find the padding, even if the graph takes none
            made[ATTENTION_MASK] = TokenColumn(sequences, None, 0, width, np.dtype(np.int64), self._pads_left)
        for info, values, pad in (
            (inputs.ids, sequences.ids, tokenizer.pad_id),
            (inputs.mask, None, 0),
            (inputs.types, sequences.types, tokenizer.pad_type),
        ):
            if info:
                made[info.name] = TokenColumn(sequences, values, pad, width, numpy_dtype(info.dtype), self._pads_left)
        return made

    def labels(self, sequences: TokenSequences, width: int) -> TokenColumn:
        """Make the column that has a label for each token. Those of the padding are ignored."""
        return TokenColumn(sequences, sequences.labels, IGNORED, width, np.dtype(np.int64), self._pads_left)

    def bound(
        self, data: Prepared, made: Mapping[str, Column], entries: Mapping[str, Tokenised], warnings: Iterable[Notice]
    ) -> Prepared:
        """Add the `made` columns to the dataset, and bind the token inputs to theirs."""
        dataset = data.dataset
        texts = [name for column, entry in entries.items() for name in entry.columns_read(column)]
        if clashing := [name for name in made if name in dataset.columns and name not in texts]:
            raise InvalidSpec(
                f"Tokenising {texts[0]!r} makes the columns {listed(clashing)}, which the dataset already has. Upload "
                "it without them, or to train on its own tokens, leave out `preprocess`."
            )
        return replace(
            data,
            dataset=ColumnDataset({**dataset.columns, **made}),
            roles=replace(data.roles, given_inputs=self._sources(dataset, texts)),
            preprocess={**data.preprocess, **entries},
            warnings=(*data.warnings, *warnings),
        )

    def warnings(self, sequences: TokenSequences, width: int, texts: list[str]) -> Iterator[Notice]:
        """Warn of rows that were cut, and of padding that the model may see."""
        lengths = sequences.lengths
        if sequences.cut_rows:
            detail = (
                f"{sequences.cut_rows} of {len(lengths)} rows of {listed(texts)} were cut to {lengths.max()} tokens. "
                f"The longest had {sequences.longest_uncut}."
            )
            yield Notice(code="text_truncated", detail=detail)
        if not self.inputs.mask and (padded := int((lengths < width).sum())):
            detail = (
                f"{padded} of {len(lengths)} rows are padded to {width} tokens, and the model takes no attention mask. "
                "Unless it is causal or masks the padding itself, that changes its outputs: pad alike at inference."
            )
            yield Notice(code="padding_unmasked", detail=detail)

    @property
    def _sees_the_padding(self) -> bool:
        """Whether padding may change the outputs. On the right, it cannot with a mask or in a decoder."""
        has_a_cache = is_decoder(self._model.program.graph.inputs)
        predicts_tokens = any(loss.target_type == "tokens" for loss in self._job.spec.losses)
        return not (self.inputs.mask or has_a_cache or predicts_tokens)

    @property
    def _pads_left(self) -> bool:
        return self._sees_the_padding and self.tokenizer.pads_left

    def _check_tables(self, sequences: TokenSequences, width: int) -> None:
        """Refuse a tokenizer whose ids or token types do not fit the model's embedding tables."""
        tokenizer = self.tokenizer
        is_padded = bool(sequences.lengths.min() < width)
        # The whole vocabulary counts, since a few rows may happen to use only its start.
        highest_id = max(int(sequences.ids.max()), tokenizer.vocabulary - 1)
        highest_type = int(sequences.types.max())
        if is_padded:
            highest_id = max(highest_id, tokenizer.pad_id)
            highest_type = max(highest_type, tokenizer.pad_type)
        for info, highest in ((self.inputs.ids, highest_id), (self.inputs.types, highest_type)):
            if info is None:
                continue
            dtype = numpy_dtype(info.dtype)
            rows = table_rows(self._model.program, info.name)
            most = rows - 1 if rows else highest
            if dtype.kind in "iu":
                most = min(most, np.iinfo(dtype).max)
            if highest > most:
                raise InvalidSpec(
                    f"The tokenizer gives the input {info.name!r} values up to {highest}, but the model takes only up "
                    f"to {most}. Upload the model with the tokenizer.json that it was trained with.",
                    "wrong_tokenizer",
                )

    def _sources(self, dataset: ColumnDataset, texts: list[str]) -> dict[str, Source]:
        """The spec's `inputs` with the token columns bound, whichever columns the model was last trained with."""
        spec, inputs = self._job.spec, self.inputs
        sources = dict(spec.inputs)
        for info in filter(None, (inputs.ids, inputs.mask, inputs.types)):
            source = given_source(spec, info.name)
            named = [column_like(dataset, name) or name for name in columns_of(source)]
            if source is None or named in ([info.name], texts):
                sources[info.name] = info.name
            elif info is inputs.ids:
                raise InvalidSpec(f"Both `inputs` and the text of {listed(texts)} feed {info.name!r}. Leave one out.")
        return sources
