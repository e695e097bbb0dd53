"""Which of a model's inputs take a tokenizer's output."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of, sequence_first_inputs
from onnxfit.records import TensorInfo

# TensorFlow's exporter may add a signature's name before, and ":0" after.
_IDS = re.compile(r"(serving_default_)?(input_(word_|token_)?ids|token_ids|(input_)?tokens)(:0)?", re.IGNORECASE)
_TYPES = re.compile(r"(serving_default_)?((token_|input_)?type_ids|segment_ids|token_types)(:0)?", re.IGNORECASE)
_MASK_NAMES = ("mask", "input_mask", "input_mask:0", "serving_default_input_mask:0")
_INTEGER = re.compile(r"u?int(8|16|32|64)")


@dataclass(frozen=True)
class TokenInputs:
    ids: TensorInfo
    mask: TensorInfo | None
    types: TensorInfo | None
    is_named: bool  # otherwise `ids` is just the only input that could take tokens
    fixed_length: int | None


def attention_mask(inputs: Iterable[str]) -> str | None:
    """The input that is 1 for a real token. A padding mask is the other way round, so it does not count."""
    return next((name for name in inputs if "attention_mask" in name.lower() or name in _MASK_NAMES), None)


def token_inputs(model: OnnxFile) -> TokenInputs | None:
    inputs = {each.name: each for each in inputs_of(model)}
    mask = inputs.get(attention_mask(name for name in inputs if "decoder" not in name and "global" not in name) or "")
    types = next((each for each in inputs.values() if _TYPES.fullmatch(each.name)), None)
    integers = [each for each in inputs.values() if _INTEGER.fullmatch(each.dtype) and each not in (mask, types)]
    named = [each for each in integers if _IDS.fullmatch(each.name)]
    rows = [each for each in integers if each.name != "position_ids" and (each.shape is None or len(each.shape) == 2)]
    if len(found := named or rows) != 1:
        return None
    length = _fixed_length(found[0], found[0].name in sequence_first_inputs(model.program))
    return TokenInputs(found[0], mask, types, bool(named), length) if named or length != 1 else None


def _fixed_length(ids: TensorInfo, sequence_first: bool) -> int | None:
    shape = ids.shape or [None]
    # An export for one row at a time may have that row's axis last.
    has_rows_last = "batch" in str(shape[-1]).lower() or (shape[-1] == 1 and isinstance(shape[0], int))
    size = shape[0 if sequence_first or has_rows_last else -1]
    return size if isinstance(size, int) else None
