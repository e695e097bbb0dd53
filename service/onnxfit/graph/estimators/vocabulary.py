"""The categories that a graph's encoders know, for each column of its inputs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.graph.ir import ML, SHAPE_READERS, Node, Program

Slot = tuple[str, int]  # an input's name, and a position in its rows

_ENCODERS = ("OneHotEncoder", "LabelEncoder", "CategoryMapper")
_TEXT_KEYS = ("cats_strings", "keys_strings", "classes_strings")
_NUMBER_KEYS = ("cats_int64s", "keys_int64s", "keys_floats")
_KEEPING_THE_ORDER = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Vocabulary:
    """The categories that the graph knows for one input column."""

    categories: list[Any]
    is_strict: bool  # the graph fails on any other value, where most encode it as "none of these"


def has_encoders(program: Program) -> bool:
    return any(map(_is_encoder, program.graph.nodes))


def vocabularies(program: Program, widths: Mapping[str, int], text_inputs: set[str]) -> dict[Slot, Vocabulary]:
    """Return the vocabulary of each input column that only encoders read.

    `widths` has each input's number of columns.
    """
    slots_of = {name: [(name, position) for position in range(width)] for name, width in widths.items()}
    encoders: defaultdict[Slot, list[Node]] = defaultdict(list)
    read_otherwise: set[Slot] = set()
    for node in program.graph.nodes:
        slots = [slot for name in node.reads for slot in slots_of.get(name, ())]
        if not slots or node.op_type in (*SHAPE_READERS, "Equal"):  # a comparison only detects missing values
            continue
        if _is_encoder(node):
            for slot in slots:
                encoders[slot].append(node)
        elif (onward := _output_slots(node, slots_of, program)) is not None:
            slots_of.update(onward)
        else:
            read_otherwise.update(slots)  # as by a tokenizer, which makes something of any text

    by_slot = {}
    for slot, nodes in encoders.items():
        categories = [key for node in nodes for key in _keys(node, is_text=slot[0] in text_inputs)]
        is_strict = any(node.op_type == "OneHotEncoder" and not node.attributes.get("zeros", 1) for node in nodes)
        if categories and slot not in read_otherwise:
            by_slot[slot] = Vocabulary(list(dict.fromkeys(categories)), is_strict)
    return by_slot


def _is_encoder(node: Node) -> bool:
    return node.domain == ML and node.op_type in _ENCODERS


def _keys(node: Node, is_text: bool) -> list[Any]:
    """Return the keys that an encoder looks up, either text or numbers. A CategoryMapper lists both kinds."""
    names = _TEXT_KEYS if is_text else _NUMBER_KEYS
    keys = [key for name in names for key in node.attributes.get(name, ())]
    in_tensor = np.ravel(node.attributes.get("keys_tensor", ())).tolist()
    return keys + [key for key in in_tensor if isinstance(key, str) == is_text]


def _output_slots(node: Node, slots_of: Mapping[str, list[Slot]], program: Program) -> dict[str, list[Slot]] | None:
    """Return the slots in each of the node's results, or None if it does more than pick and join columns."""
    first = slots_of.get(node.inputs[0]) if node.inputs else None
    result = node.outputs[0]
    if node.op_type == "Where":  # an imputer, which replaces missing values with a constant
        branches = [slots_of[name] for name in node.inputs[1:] if name in slots_of]
        return {result: branches[0]} if len(branches) == 1 else None
    if first is None:
        return None
    if node.op_type in _KEEPING_THE_ORDER:
        return {result: first}
    if node.op_type == "ArrayFeatureExtractor" or (node.op_type == "Gather" and _is_across_columns(node)):
        indices = _stored_numbers(program, node.inputs[1])
        if indices and all(-len(first) <= index < len(first) for index in indices):
            return {result: [first[index] for index in indices]}
    if node.op_type == "Concat" and _is_across_columns(node) and all(name in slots_of for name in node.inputs):
        return {result: [slot for name in node.inputs for slot in slots_of[name]]}
    if node.op_type == "Split" and _is_across_columns(node) and len(node.outputs) == len(first):
        return {name: [slot] for name, slot in zip(node.outputs, first, strict=True)}
    if node.op_type == "Slice" and len(node.inputs) > 3:
        starts, ends, axes, steps = (_stored_numbers(program, name) for name in [*node.inputs, ""][1:5])
        if len(starts) == len(ends) == 1 and axes in ([1], [-1]) and steps in ([], [1]):
            return {result: first[starts[0] : ends[0]]}
    return None


def _is_across_columns(node: Node) -> bool:
    return node.attributes.get("axis") in (1, -1)


def _stored_numbers(program: Program, name: str) -> list[int]:
    stored = program.stored.get(program.origin(name))
    if not stored or stored.dtype.kind != "i":
        return []
    return stored.read().ravel().tolist()
