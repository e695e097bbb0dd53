"""Chooses where a new head goes: which output, and in place of its last layer or on top of it."""

from dataclasses import dataclass

import numpy as np

from onnxfit.data.feeds import TokenMask
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.outputs.class_lists import classes_of
from onnxfit.graph.outputs.readings import final_activation
from onnxfit.graph.stored import Array, is_float
from onnxfit.planning.head.add import feature_axis
from onnxfit.planning.head.classes import HeadTarget
from onnxfit.planning.head.last_layer import HeadTail, LastLayer, Shapes, find_last_layer, follow, nodes_after
from onnxfit.planning.head.sample import HeadSample
from onnxfit.spec import Head, Pooling
from onnxfit.targets.ml_classifiers import comes_from_a_classifier

_ENCODER_OUTPUTS = ("last_hidden_state", "token_embeddings")


@dataclass(frozen=True)
class ReplaceSite:
    """The place of a head that replaces an output's last layer."""

    output: str
    positions: tuple[int, ...]  # the axes of a row, other than the classes'
    layer: LastLayer
    tail: HeadTail
    shapes: Shapes


@dataclass(frozen=True)
class AddSite:
    """The place of a head that goes on top of an output."""

    output: str
    positions: tuple[int, ...]
    features: Array
    pooling: Pooling
    mask: TokenMask | None


def choose_site(
    head: Head, model: OnnxFile, outputs: list[str], sample: HeadSample, target: HeadTarget
) -> ReplaceSite | AddSite:
    """Choose the output that takes the head. Its last layer is replaced if that fits the target."""
    program = model.program
    layers = {}
    if head.kind != "add":
        layers = {name: layer for name in outputs if (layer := find_last_layer(program, name))}
    wanted = list(outputs)
    for layer in layers.values():
        wanted += [layer.node.inputs[0], layer.scores, *(node.outputs[0] for node in nodes_after(program, layer))]
    computable = [name for name in wanted if set(program.inputs_behind(name)) <= sample.feeds.keys()]
    values = {name: value for name, value in sample.run(model, computable).items() if isinstance(value, np.ndarray)}
    shapes = {name: value.shape for name, value in values.items()}
    floats = [name for name in outputs if name in values and is_float(values[name].dtype)]

    sites = [
        _replacing(model, name, layer, shapes, sample.rows)
        for name, layer in layers.items()
        if name in floats or name not in values
    ]
    fitting = [site for site in sites if target.fits(site.positions)]
    if not fitting and head.kind == "replace":
        fitting = sites
    if len({site.layer for site in fitting}) > 1:
        raise _ambiguous([site.output for site in fitting])
    if fitting:
        site = max(fitting, key=lambda site: final_activation(program, site.output) is not None)
        if site.layer.rectified and head.kind is None and not _holds_scores(model, site.output):
            raise InvalidSpec(
                f"The output {site.output!r} could hold scores or features. Set `head.kind` to `replace` for scores, "
                "or to `add` for features.",
                "ambiguous_head",
            )
        return site
    if head.kind == "replace":
        raise InvalidSpec(
            f"No output among {listed(outputs)} comes from a last layer that can be replaced: a Gemm, MatMul, Conv or "
            'LinearClassifier. To put a head on top of an output, give "head": {"kind": "add"}.',
            "head_unsupported",
        )
    features = [name for name in floats if values[name].ndim > 1 and len(values[name]) == sample.rows]
    features = [name for name in features if name in _ENCODER_OUTPUTS] or features
    if not features:
        raise InvalidSpec(
            f"No output among {listed(outputs)} comes from a last layer that can be replaced, or is a tensor with a "
            "row of floats for each row of data, so none can take a head.",
            "head_unsupported",
        )
    if len(features) > 1:
        raise _ambiguous(features)
    output = features[0]
    if head.kind is None and (_holds_scores(model, output) or values[output][0].size == 1):
        why = "its last layer cannot be replaced"
        if output in layers:
            why = "they do not line up with the target"
        raise InvalidSpec(
            f"The output {output!r} seems to hold scores, not features, but {why}. To put a head on top of it even "
            "so, set `head.kind` to `add`.",
            "ambiguous_head",
        )
    return _adding(head, model, output, values[output], sample, target)


def _holds_scores(model: OnnxFile, output: str) -> bool:
    classifies = comes_from_a_classifier(model.program, output)
    return classifies or bool(final_activation(model.program, output) or classes_of(model, output))


def _ambiguous(outputs: list[str]) -> InvalidSpec:
    return InvalidSpec(f"The outputs {listed(outputs)} could each take the head. Give `head.output`.", "ambiguous_head")


def _replacing(model: OnnxFile, output: str, layer: LastLayer, shapes: Shapes, rows: int) -> ReplaceSite:
    tail = follow(model.program, [layer], shapes)
    shape, axis = shapes.get(output, shapes[layer.scores]), tail.axes[output]
    others = shape[:axis] + shape[axis + 1 :]
    if others[:1] == (rows,):
        others = others[1:]
    return ReplaceSite(output, others, layer, tail, shapes)


def _adding(
    head: Head, model: OnnxFile, output: str, features: Array, sample: HeadSample, target: HeadTarget
) -> AddSite:
    """Settle the pooling of a head that goes on top of `output`."""
    mask = sample.mask
    if mask and (mask.is_guessed or features.ndim != 3 or sample.feeds[mask.name].shape != features.shape[:2]):
        mask = None
    pooling = head.pooling
    if pooling is None:
        axis: int | None = -1
        if not mask and features.ndim != 2:
            axis = feature_axis(model.program, output)
        if axis is None:
            raise InvalidSpec(
                f"The graph does not show which axis of the output {output!r} holds the features. Set `head.pooling` "
                "to `mean` if it is the last, or to `global_average` if it is the second.",
                "ambiguous_head",
            )
        if axis == 1:
            pooling = "global_average"
        elif features.ndim == 2 or (target.shape and target.holds_labels_at(features.shape[1:-1])):
            pooling = "none"
        else:
            pooling = "mean"
    if (pooling != "none" and features.ndim == 2) or (pooling == "first" and features.ndim != 3):
        raise InvalidSpec(
            f"The `head.pooling` {pooling!r} does not suit the output {output!r}, whose rows have the shape "
            f"{list(features.shape[1:])}. Leave it out to have it chosen."
        )
    positions = features.shape[1:-1] if pooling == "none" else ()
    return AddSite(output, positions, features, pooling, mask)
