"""A language model's interface: which inputs take tokens, how many it knows and takes, and what its outputs hold."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of, outputs_of, sequence_first_inputs
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.roles import CARRIERS
from onnxfit.graph.stored import is_float
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.transformer_names import POSITION_IDS, attention_mask, is_decoder, without_cache_outputs

# TensorFlow's exporter may add a signature's name before, and ":0" after.
_IDS = re.compile(r"(serving_default_)?(input_(word_|token_)?ids|token_ids|(input_)?tokens)(:0)?", re.IGNORECASE)
_TYPES = re.compile(r"(serving_default_)?((token_|input_)?type_ids|segment_ids|token_types)(:0)?", re.IGNORECASE)
_EMBEDDINGS = re.compile(r"embed|hidden|pool|sentence|vector|encod|dense_vec", re.IGNORECASE)
_SCORES = re.compile(r"logit|prob|score|predict|label|class", re.IGNORECASE)
_INTEGER = re.compile(r"u?int(8|16|32|64)")

_REARRANGING = CARRIERS - {"CastLike", "Split", "Pad", "Neg"}
_RETYPING = ("Identity", "Cast", "DequantizeLinear")
_FUSED = "EmbedLayerNormalization"  # takes ids and types, then the tables of words, positions and types


@dataclass(frozen=True)
class TokenInputs:
    """The inputs of a model that take a tokenizer's output."""

    ids: TensorInfo
    mask: TensorInfo | None
    types: TensorInfo | None
    is_named: bool  # `ids` has a usual name. Otherwise it is merely the only input that could take tokens.
    fixed_length: int | None


def token_inputs(model: OnnxFile) -> TokenInputs | None:
    """Find the inputs for token ids, the attention mask and token types. Returns None if no one input takes the ids."""
    inputs = {info.name: info for info in inputs_of(model)}
    mask = inputs.get(attention_mask(inputs) or "")
    types = next((info for info in inputs.values() if _TYPES.fullmatch(info.name)), None)
    integers = [info for info in inputs.values() if _INTEGER.fullmatch(info.dtype) and info not in (mask, types)]
    named = [info for info in integers if _IDS.fullmatch(info.name)]
    sequences = [
        info for info in integers if info.name != POSITION_IDS and (info.shape is None or len(info.shape) == 2)
    ]
    candidates = named or sequences
    if len(candidates) != 1:
        return None
    ids = candidates[0]
    length = _fixed_length(ids, ids.name in sequence_first_inputs(model.program))
    if not named and length == 1:
        return None
    return TokenInputs(ids, mask, types, bool(named), length)


def predicts_tokens(model: OnnxFile) -> bool:
    """Whether an output has a score for each token of the vocabulary, at each position."""
    inputs = token_inputs(model)
    vocabulary = table_rows(model.program, inputs.ids.name) if inputs else None
    for info in _main_outputs(model):
        size = info.shape[-1] if info.shape else None
        if isinstance(size, int) and vocabulary:
            if size == vocabulary and len(info.shape or ()) == 3:
                return True
        elif is_decoder(model.program.graph.inputs) and not _EMBEDDINGS.search(info.name):
            return True
    return False


def gives_one_score(model: OnnxFile) -> bool:
    """Whether the model gives a single number for a row, as a reranker does."""
    return all(info.shape and info.shape[1:] in ([], [1]) for info in _main_outputs(model))


def gives_embeddings(model: OnnxFile, expected: bool = False) -> bool:
    """Whether the model is an encoder with no head. If that is `expected`, any vector with a neutral name will do."""
    outputs = _main_outputs(model)
    if gives_one_score(model) or predicts_tokens(model) or any(_SCORES.search(info.name) for info in outputs):
        return False
    return expected or any(_EMBEDDINGS.search(info.name) for info in outputs)


def embedding_output(model: OnnxFile, to_be_pooled: bool) -> str:
    """Choose the output that an encoder's callers compare: its vector for a text, or else those for the tokens.

    BERT's pooler, which ends in a Tanh, was trained for another task, so it comes last. If the output is
    `to_be_pooled`, the tokens' vectors come first.
    """

    def rank(info: TensorInfo) -> tuple[bool, ...]:
        last = model.program.producers.get(model.program.origin(info.name))
        is_pooled = len(info.shape or ()) == 2
        is_a_pooler = "pooler" in info.name or (is_pooled and last is not None and last.op_type == "Tanh")
        is_named = bool(_EMBEDDINGS.search(info.name))
        return "float" in info.dtype, not is_a_pooler, is_named, is_pooled != to_be_pooled, "last" in info.name

    return max(_main_outputs(model), key=rank).name


def _main_outputs(model: OnnxFile) -> list[TensorInfo]:
    names = without_cache_outputs(model.program.graph.outputs)
    return [info for info in outputs_of(model) if info.name in names]


def table_rows(program: Program, input_name: str) -> int | None:
    """Return the size of the smallest embedding table that this input indexes, or None if it indexes none."""
    sizes = [rows for indices, rows in _lookups(program) if program.origin(indices, _REARRANGING) == input_name]
    return min(sizes, default=None)


def longest_sequence(program: Program) -> int | None:
    """Return the longest sequence that the model's table of position embeddings allows.

    Returns None if there is no such table, as with rotary or relative positions.
    """
    limits = []
    for indices, rows in _lookups(program):
        first = _first_position(program, indices)
        if first is not None:
            limits.append(rows - first)
    fused = [_row_count(program, node.inputs[3]) for node in program.graph.walk() if node.op_type == _FUSED]
    sliced = [_sliced_positions(program, node) for node in program.graph.walk() if node.op_type == "Slice"]
    return min(filter(None, [*limits, *fused, *sliced]), default=None)


def _fixed_length(ids: TensorInfo, sequence_first: bool) -> int | None:
    """Return the sequence length that the input declares, or None if it is dynamic."""
    shape = ids.shape or [None]
    # An export for one row at a time may have that row's axis last.
    has_rows_last = "batch" in str(shape[-1]).lower() or (shape[-1] == 1 and isinstance(shape[0], int))
    size = shape[0 if sequence_first or has_rows_last else -1]
    return size if isinstance(size, int) else None


def _lookups(program: Program) -> Iterator[tuple[str, int]]:
    """Yield the indices of each embedding lookup, with the number of rows in its table."""
    for node in program.graph.walk():
        pairs = []
        if node.op_type == "Gather" and not node.attributes.get("axis"):
            pairs = [(node.inputs[1], node.inputs[0])]
        elif node.op_type == _FUSED:
            pairs = [(node.inputs[0], node.inputs[2]), (node.inputs[1], node.inputs[4])]
        for indices, table in pairs:
            if rows := _row_count(program, table):
                yield indices, rows


def _row_count(program: Program, table: str) -> int | None:
    stored = program.stored.get(program.origin(table, _RETYPING))
    return stored.shape[0] if stored and len(stored.shape) == 2 else None


def _stored_int(program: Program, name: str) -> int | None:
    number = program.number(program.origin(name, ("Identity", "Cast", "Unsqueeze")))
    return number if type(number) is int else None


def _first_position(program: Program, name: str) -> int | None:
    """Where these indices start, if they count along the sequence. RoBERTa's and BART's start at 2."""
    name = program.origin(name, _REARRANGING)
    if stored := program.stored.get(name):
        values = stored.read().ravel()
        counts_up = stored.dtype.kind == "i" and len(values) > 1 and (np.diff(values) == 1).all()
        return int(values[0]) if counts_up else None
    if (node := program.producers.get(name)) is None:
        return 0 if name == POSITION_IDS else None
    if node.op_type == "Range":
        return _stored_int(program, node.inputs[0]) or 0
    if node.op_type == "CumSum":
        return 0 if node.attributes.get("exclusive") else 1
    if node.op_type in ("Add", "Sub", "Mul") and (first := _first_position(program, node.inputs[0])) is not None:
        shift = _stored_int(program, node.inputs[1])
        if node.op_type == "Mul":  # by the mask
            return first if shift is None else None
        if shift is not None:
            return first + shift if node.op_type == "Add" else first - shift
    return None


def _sliced_positions(program: Program, node: Node) -> int | None:
    """Return the length of a position table that this Slice cuts to the input's length, to add to the embeddings."""
    table = program.stored.get(node.inputs[0])
    if not table or not is_float(table.dtype) or len(table.shape) < 2 or len(node.inputs) < 4:
        return None
    is_added = any(user.op_type == "Add" for user, _ in program.consumers.get(node.outputs[0], ()))
    follows_input = not program.is_constant(node.inputs[2]) and _stored_int(program, node.inputs[1]) == 0
    axis = _stored_int(program, node.inputs[3])
    if is_added and follows_input and axis is not None:
        return table.shape[axis]
    return None
