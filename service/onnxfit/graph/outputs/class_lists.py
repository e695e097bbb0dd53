"""Reads the classes that a model knows from its graph, its metadata or its config, and updates them for a new head."""

import ast
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import CLASSES_KEY, Label, are_labels, outputs_of, recorded
from onnxfit.graph.ir import ML, Program
from onnxfit.graph.outputs.decisions import decision_behind, labels_of, ranking_source

_WITH_CLASS_LISTS = ("ZipMap", "LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
_BY_POSITION = ("names", "classes", "labels", "class_names", "id2label")  # exporters' keys in the metadata
_LISTS = (*_BY_POSITION, "label2id")
_COUNTS = ("nc", "num_classes", "num_labels")


def classes_of(model: OnnxFile, output: str, count: int | None = None) -> list[Label] | None:
    """Return the model's own class list, in the order of `output` or of its scores.

    `count` is their number, if known.
    """
    in_file = _recorded_for(model, output) or _in_graph(model.program, output, count) or exporters_classes(model)
    return in_file or _in_config(model, output)


def _recorded_for(model: OnnxFile, output: str) -> list[Label] | None:
    """Return the classes that an earlier retraining recorded.

    One list serves a label, its scores and their probabilities alike, whichever of them was trained.
    """
    lists = recorded(model, CLASSES_KEY)
    source = ranking_source(model.program, output)
    related = (classes for name, classes in lists.items() if ranking_source(model.program, name) == source)
    return lists.get(output) or next(related, None)


def _in_graph(program: Program, output: str, count: int | None) -> list[Label] | None:
    if decision := decision_behind(program, output):
        # A position may be named by another output's text, but another output's numbers would be taken for positions.
        others = (each.labels(program) for each in labels_of(program, decision.scores).values())
        names = (each for each in others if each and isinstance(each[0], str))
        return decision.labels(program, count) or next(names, None)
    named = (each.labels(program, count) for each in labels_of(program, output).values())
    if labels := next(filter(None, named), None):
        return labels
    upstream = program.graph.pruned([output]).nodes
    scores = {name for node in upstream for name in node.outputs}
    for node in reversed(program.graph.nodes):
        if node.op_type == "ArrayFeatureExtractor":
            # An exporter may rescale the scores after it has taken their label.
            decision = decision_behind(program, node.outputs[0])
            if decision and decision.scores in scores:
                return decision.labels(program)
        if node.domain == ML and node.op_type in _WITH_CLASS_LISTS and scores.intersection(node.outputs):
            for name, labels in node.attributes.items():
                if name.startswith("classlabels_") and labels:
                    return list(labels)
    return None


def exporters_classes(model: OnnxFile) -> list[Label] | None:
    """Return the class list that an exporter left in the metadata."""
    for key in _BY_POSITION:
        entry = _parsed(model.metadata.get(key, ""))[0]
        if isinstance(entry, dict):
            with suppress(ValueError, TypeError, OverflowError):
                entry = [entry[index] for index in sorted(entry, key=int)]
        if are_labels(entry):
            return entry
    return None


def _in_config(model: OnnxFile, output: str) -> list[Label] | None:
    """Return the names in the model's `config.json`, if `output` may hold their scores and perhaps one for no class.

    An export without its last layer, such as an encoder's, still has them in that file.
    """
    if not model.configs.model or not (names := model.configs.model.classes()):
        return None
    shape = next((info.shape for info in outputs_of(model) if info.name == output), None) or []
    if "logit" in output.lower() or {len(names), len(names) + 1}.intersection(shape[1:2] + shape[-1:]):
        return list(names)
    return None


def record_classes(model: OnnxFile, outputs: Iterable[str], classes: list[Label]) -> None:
    """Record the classes of these outputs in the model's metadata."""
    text = json.dumps(recorded(model, CLASSES_KEY) | dict.fromkeys(outputs, classes), ensure_ascii=False)
    model.set_metadata({CLASSES_KEY: text})


def renew_exporters_lists(model: OnnxFile, old_count: int, classes: list[Label]) -> None:
    """Rewrite the class lists and counts that exporters left in the metadata, each in the form that it had.

    One whose length is not `old_count` belongs to some other output, and stays.
    """
    lengths = (1, 2) if old_count == 1 else (old_count,)
    for entry in model.proto.metadata_props:
        if entry.key in _COUNTS and entry.value in map(str, lengths):
            entry.value = str(len(classes))
        elif entry.key in _LISTS:
            old, write = _parsed(entry.value)
            if isinstance(old, list | dict) and len(old) in lengths:
                new: Any = classes if isinstance(old, list) else dict(enumerate(classes))
                if entry.key == "label2id":
                    new = {label: place for place, label in enumerate(classes)}
                entry.value = write(new)


def _parsed(text: str) -> tuple[Any, Callable[[Any], str]]:
    """Parse JSON, or a Python literal as Ultralytics writes it.

    Returns the value, which is None for any other text, and a function that writes the same form.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(text), partial(json.dumps, ensure_ascii=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text), repr
    return None, repr
