"""Turns columns of text into the token columns that a model takes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxfit.data.binding import Source, column_like, columns_of
from onnxfit.data.casts import numpy_dtype, refuse_lists
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.tokens import TokenColumn, Tokenizer, TokenSequences
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.tokens import TokenInputs, longest_sequence, table_rows, token_inputs
from onnxfit.planning.inputs.kept import kept_file
from onnxfit.planning.inputs.kinds.base import ColumnKind, Preparation, Prepared
from onnxfit.planning.inputs.kinds.text_choice import default_text, given_source, given_text
from onnxfit.schemas.companions import TOKENIZER
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec, Text
from onnxfit.transformer_names import ATTENTION_MASK, is_decoder


class TextKind(ColumnKind):
    """Text becomes a new column for each of the model's token inputs, called like that input."""

    def columns_to_make(self, model: OnnxFile) -> list[str]:
        inputs = token_inputs(model)
        return [inputs.ids.name] if inputs else []

    def text_columns(self, spec: JobSpec) -> list[str]:
        entries = [(name, entry) for name, entry in spec.preprocess.items() if isinstance(entry, Text)]
        return [column for name, entry in entries for column in entry.columns_read(name)]

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        spec, model, dataset = job.spec, job.model, data.dataset
        inputs = token_inputs(model)
        choice = given_text(spec, data)
        if inputs and not choice:
            choice = default_text(spec, data, model, inputs, has_tokenizer=TOKENIZER in job.files)
        if not choice:
            return data
        column, entry = choice
        texts = entry.columns_read(column)
        for name in texts:
            refuse_lists(name, dataset.columns[name])
        if inputs is None:
            raise InvalidSpec(
                f"`preprocess` tokenises {column!r}, but none of the model's inputs "
                f"({listed(model.program.graph.inputs)}) is called `input_ids` or is its only row of integers. A "
                "string input takes the text as it is.",
                "type_mismatch",
            )

        tokenizer = _tokenizer(column, inputs, job)
        entry = entry.model_copy(update={"max_length": _max_length(entry, tokenizer, inputs, model)})
        sequences = _tokenised(tokenizer, dataset, texts, entry.max_length, job)
        width, pads_left = _padding(sequences, tokenizer, inputs, job)
        _check_tables(sequences, width, tokenizer, inputs, model)

        made = _columns(sequences, width, pads_left, tokenizer, inputs)
        if clashing := [name for name in made if name in dataset.columns and name not in texts]:
            raise InvalidSpec(
                f"Tokenising {column!r} makes the columns {listed(clashing)}, which the dataset already has. Upload it "
                "without them, or to train on its own tokens, leave out `preprocess`."
            )
        return Prepared(
            dataset=ColumnDataset(dataset.columns | made),
            roles=replace(data.roles, given_inputs=_sources(spec, dataset, texts, inputs)),
            preprocess={**data.preprocess, column: entry},
            warnings=(*data.warnings, *_warnings(sequences, width, texts, inputs)),
        )


def _tokenizer(column: str, inputs: TokenInputs, job: Preparation) -> Tokenizer:
    if TOKENIZER not in job.files:
        raise InvalidSpec(
            f"Column {column!r} holds text, and the input {inputs.ids.name!r} takes tokens, but the model has no "
            "tokenizer. Upload the model again with one: with curl, add -F tokenizer=@tokenizer.json.",
            "no_tokenizer",
        )
    return Tokenizer(job.files[TOKENIZER])


def _tokenised(
    tokenizer: Tokenizer, dataset: ColumnDataset, texts: list[str], max_length: int | None, job: Preparation
) -> TokenSequences:
    """Tokenise all rows. That is done once, at the job's submission, and its attempts read the kept file."""
    columns = [dataset.columns[name] for name in texts]
    key = ["tokens", job.dataset_id, texts, max_length]
    path = kept_file(key, job.files, job.scratch, lambda path: tokenizer.encode(columns, max_length, path))
    return TokenSequences.read(path)


def _padding(
    sequences: TokenSequences, tokenizer: Tokenizer, inputs: TokenInputs, job: Preparation
) -> tuple[int, bool]:
    """The length that rows are padded to, and whether on the left."""
    width = inputs.fixed_length or int(sequences.lengths.max())
    if not _sees_the_padding(job.spec, inputs, job.model):
        return width, False
    # Then it must be padded as its callers pad it, and the tokenizer's file tells how.
    if tokenizer.padded_length and not inputs.fixed_length:
        longest = longest_sequence(job.model.program) or tokenizer.padded_length
        width = max(width, min(tokenizer.padded_length, longest))
    return width, tokenizer.pads_left


def _sees_the_padding(spec: JobSpec, inputs: TokenInputs, model: OnnxFile) -> bool:
    """Tell whether padding may change the outputs. On the right, it cannot with a mask or in a decoder."""
    has_a_cache = is_decoder(model.program.graph.inputs)
    return not (inputs.mask or has_a_cache or any(loss.target_type == "tokens" for loss in spec.losses))


def _max_length(entry: Text, tokenizer: Tokenizer, inputs: TokenInputs, model: OnnxFile) -> int | None:
    """Choose the length in tokens at which rows are cut. None if nothing limits it."""
    most = inputs.fixed_length or longest_sequence(model.program)
    if most and entry.max_length and entry.max_length > most:
        raise InvalidSpec(f"`max_length` is {entry.max_length}, but the model takes at most {most} tokens.")
    length = entry.max_length or inputs.fixed_length or min(filter(None, (tokenizer.max_length, most)), default=None)
    if length and length < (least := tokenizer.shortest(entry.pair is not None)):
        raise InvalidSpec(f"A `max_length` of {length} leaves no room for text. With special tokens, it takes {least}.")
    return length


def _check_tables(
    sequences: TokenSequences, width: int, tokenizer: Tokenizer, inputs: TokenInputs, model: OnnxFile
) -> None:
    """Refuse a tokenizer whose ids or token types do not fit the model's embedding tables."""
    is_padded = bool(sequences.lengths.min() < width)
    # The whole vocabulary counts, since a few rows may happen to use only its start.
    highest_id = max(int(sequences.ids.max()), tokenizer.vocabulary - 1)
    highest_type = int(sequences.types.max())
    if is_padded:
        highest_id = max(highest_id, tokenizer.pad_id)
        highest_type = max(highest_type, tokenizer.pad_type)
    for info, highest in ((inputs.ids, highest_id), (inputs.types, highest_type)):
        if info is None:
            continue
        dtype = numpy_dtype(info.dtype)
        rows = table_rows(model.program, info.name)
        most = rows - 1 if rows else highest
        if dtype.kind in "iu":
            most = min(most, np.iinfo(dtype).max)
        if highest > most:
            raise InvalidSpec(
                f"The tokenizer gives the input {info.name!r} values up to {highest}, but the model takes only up to "
                f"{most}. Upload the model with the tokenizer.json that it was trained with.",
                "wrong_tokenizer",
            )


def _columns(
    sequences: TokenSequences, width: int, pads_left: bool, tokenizer: Tokenizer, inputs: TokenInputs
) -> dict[str, TokenColumn]:
    """Make a column for each of the model's token inputs."""
    made = {}
    if not inputs.mask:  # `next_token` needs a mask to find the padding, even if the graph takes none
        made[ATTENTION_MASK] = TokenColumn(sequences, None, 0, width, np.dtype(np.int64), pads_left)
    for info, values, pad in (
        (inputs.ids, sequences.ids, tokenizer.pad_id),
        (inputs.mask, None, 0),
        (inputs.types, sequences.types, tokenizer.pad_type),
    ):
        if info:
            made[info.name] = TokenColumn(sequences, values, pad, width, numpy_dtype(info.dtype), pads_left)
    return made


def _sources(spec: JobSpec, dataset: ColumnDataset, texts: list[str], inputs: TokenInputs) -> dict[str, Source]:
    """The spec's `inputs` with the token columns bound, whichever columns the model was last trained with."""
    sources = dict(spec.inputs)
    for info in filter(None, (inputs.ids, inputs.mask, inputs.types)):
        source = given_source(spec, info.name)
        named = [column_like(dataset, name) or name for name in columns_of(source)]
        if source is None or named in ([info.name], texts):
            sources[info.name] = info.name
        elif info is inputs.ids:
            raise InvalidSpec(f"Both `inputs` and the text of {listed(texts)} feed {info.name!r}. Leave one out.")
    return sources


def _warnings(sequences: TokenSequences, width: int, texts: list[str], inputs: TokenInputs) -> Iterator[Notice]:
    lengths = sequences.lengths
    if sequences.cut_rows:
        detail = (
            f"{sequences.cut_rows} of {len(lengths)} rows of {listed(texts)} were cut to {lengths.max()} tokens. The "
            f"longest had {sequences.longest_uncut}."
        )
        yield Notice(code="text_truncated", detail=detail)
    if not inputs.mask and (padded := int((lengths < width).sum())):
        detail = (
            f"{padded} of {len(lengths)} rows are padded to {width} tokens, and the model takes no attention mask. "
            "Unless it is causal or masks the padding itself, that changes its outputs: pad alike at inference."
        )
        yield Notice(code="padding_unmasked", detail=detail)
