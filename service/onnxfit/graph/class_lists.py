"""Writes a new head's classes into a model's metadata."""

import ast
import json
from collections.abc import Iterable
from typing import Any

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import CLASSES_KEY, Label, recorded

_LISTS = ("names", "classes", "labels", "class_names", "id2label", "label2id")
_COUNTS = ("nc", "num_classes", "num_labels")


def record_classes(model: OnnxFile, outputs: Iterable[str], classes: list[Label]) -> None:
    text = json.dumps(recorded(model, CLASSES_KEY) | dict.fromkeys(outputs, classes), ensure_ascii=False)
    entries = model.proto.metadata_props
    (next((each for each in entries if each.key == CLASSES_KEY), None) or entries.add(key=CLASSES_KEY)).value = text


def renew_exporters_lists(model: OnnxFile, old_count: int, classes: list[Label]) -> None:
    """Each keeps its form. One of another length belongs to some other output."""
    lengths = (1, 2) if old_count == 1 else (old_count,)
    for entry in model.proto.metadata_props:
        if entry.key in _COUNTS and entry.value in map(str, lengths):
            entry.value = str(len(classes))
        elif entry.key in _LISTS and isinstance(old := _literal(entry.value), list | dict) and len(old) in lengths:
            new: Any = classes if isinstance(old, list) else dict(enumerate(classes))
            if entry.key == "label2id":
                new = {label: place for place, label in enumerate(classes)}
            entry.value = json.dumps(new, ensure_ascii=False) if _is_json(entry.value) else repr(new)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
