"""All that a loss needs to know of a detector, and the steps that find it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.detectors.decoder import has_nms
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.interface import Label
from onnxfit.graph.outputs.class_lists import classes_of
from onnxfit.graph.outputs.readings import Reading
from onnxfit.spec import Image, Loss, Preprocess
from onnxfit.spec.detectors import Background, DetectorLayout, Matching
from onnxfit.targets.detectors.anchors import anchors_from
from onnxfit.targets.detectors.box_formats import to_corners, with_format
from onnxfit.targets.detectors.classes import background_of, has_objectness, of_objects
from onnxfit.targets.detectors.levels import SCORES, Level, LevelFinder
from onnxfit.targets.detectors.probe import DecoderProbe

LAYOUT_KEY = "onnxfit.detector"  # in the metadata of a retrained file
_OF_THE_BOXES = ("box_format", "units", "anchor_sizes", "strides", "anchors", "variances")


@dataclass(frozen=True)
class Detector:
    """Where a detector's boxes and scores are, and what they mean.

    Its reading has a row for each candidate: the box's four numbers, and the logits of any objectness and the classes.
    """

    reading: Reading
    layout: DetectorLayout  # with every choice made
    size: tuple[int, int]  # the height and the width that its pixels refer to
    # Each candidate's centre and size, in fractions of the input. With a `decoding`, its two strides follow.
    anchors: list[list[float]]
    classes: list[Label] | None  # of objects, if the file names them

    @property
    def boxes(self) -> str | list[str]:
        """The values that hold the boxes, as the spec names them."""
        return _one_or_all([table.value for table in self.reading.tables[0]])

    @property
    def scores(self) -> str | list[str]:
        return _one_or_all([table.value for group in self.reading.tables[1:] for table in group])

    @property
    def width(self) -> int:
        return sum(group[0].count for group in self.reading.tables)

    @property
    def class_count(self) -> int:
        """How many classes of objects there are."""
        return self.width - 4 - bool(self.layout.objectness) - (self.layout.background != "none")


def find_detector(model: OnnxFile, probe: DecoderProbe, loss: Loss, size: tuple[int, int]) -> Detector:
    """Find what the loss leaves open. Where the graph does not show it, `InvalidSpec` says what to give."""
    layout = _given_layout(model, loss)
    levels = _levels(LevelFinder(probe, loss, layout, size), layout, model)
    output = _output_of(model, levels[0], loss)
    names = classes_of(model, output)
    layout = _with_score_layout(layout, levels, names, probe)

    if layout.decoding:
        size = probe.inner_sizes[0] if probe.inner_sizes else size
        anchors = anchors_from(layout, levels, probe, size)
    else:
        at_zero = np.vstack([level.boxes.take(probe.at_zero[level.boxes.value]) for level in levels])
        layout, size = with_format(layout, levels[0].boxes, probe, size) or (layout, size)
        corners = at_zero @ to_corners(layout, size)
        anchors = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    if layout.matching is None:
        layout = layout.model_copy(update={"matching": _usual_matching(layout, levels, probe, model)})

    groups = (
        [level.boxes for level in levels],
        [level.objectness for level in levels],
        [level.scores for level in levels],
    )
    tables = tuple(tuple(filter(None, group)) for group in groups if all(group))
    count = sum(group[0].count for group in tables[1:]) - bool(layout.objectness) - (layout.background != "none")
    if count < 1:
        raise InvalidSpec("With that `layout`, the model has no score left for a class.", "shape_mismatch")
    reading = Reading(output, "detections", tables=tables)
    return Detector(reading, layout, size, anchors.tolist(), of_objects(names, count, layout.background))


def input_size(preprocess: Mapping[str, Preprocess]) -> tuple[int, int]:
    """The height and the width of the images that the model is given."""
    for settings in preprocess.values():
        if isinstance(settings, Image) and isinstance(settings.crop, list):
            return settings.crop[0], settings.crop[1]
    raise InvalidSpec("The target holds boxes, but no column of images feeds the model.", "unbound_input")


def _levels(finder: LevelFinder, layout: DetectorLayout, model: OnnxFile) -> list[Level]:
    if model.metadata.get("task") == "obb":
        raise InvalidSpec("The model gives rotated boxes, which onnxfit cannot train.", "not_a_detector")
    levels = finder.offsets() if layout.decoding else finder.decoded()
    if len({(level.scores.count, level.objectness is None) for level in levels}) == 1:
        return levels
    if not layout.decoding and (offsets := finder.offsets()):
        raise InvalidSpec(
            f"The model gives offsets in {listed(level.boxes.value for level in offsets)}, and its callers make "
            'boxes of them. Say how they do, as in "losses": [{"layout": {"decoding": "yolox"}}]. The decodings '
            "`yolox` and `distances` need no more. `ssd`, `yolov3` and `yolov5` also need the vendor's `anchor_sizes`, "
            "such as [[16, 32], [64, 128], [256, 512]] for three feature maps with two square anchors in each cell.",
            "decoding_needed",
        )
    if not layout.decoding and has_nms(model.program.graph):
        raise InvalidSpec(
            "The model shows no boxes for all of its candidates. It may decode only the best ones, as torchvision's "
            "RetinaNet and FCOS do. Export it so that it gives every candidate's box and scores, without its NMS.",
            "not_a_detector",
        )
    wanted = "offsets" if layout.decoding else "boxes"
    raise InvalidSpec(
        f"The target holds boxes, but the model shows no {wanted} with scores for the same candidates. Its outputs are "
        f"{listed(model.program.graph.outputs)}. If it is a detector, name the tensors in the loss's `boxes` and "
        "`scores`, and give `box_format` and `units` in its `layout`.",
        "not_a_detector",
    )


def _output_of(model: OnnxFile, level: Level, loss: Loss) -> str:
    """The output that the scores end in, under whose name the classes are recorded."""
    after = downstream(model.program, [level.scores.value])
    outputs = [name for name in model.program.graph.outputs if name in after]
    if loss.output and loss.output not in outputs:
        detail = f"The detector's scores end in {listed(outputs)}, not in {loss.output!r}. Leave `output` out."
        raise InvalidSpec(detail, "unknown_output")
    return loss.output or next(filter(SCORES.search, outputs), outputs[0])


def _with_score_layout(
    layout: DetectorLayout, levels: list[Level], names: list[Label] | None, probe: DecoderProbe
) -> DetectorLayout:
    """Fill in whether there is an objectness, or a background."""
    level = levels[0]
    chosen: dict[str, Any] = {"objectness": layout.objectness, "background": layout.background}
    if level.objectness or layout.objectness is None:
        chosen["objectness"] = layout.background in (None, "none") and has_objectness(level, names, probe)
    if layout.background is None and chosen["objectness"]:
        chosen["background"] = "none"
    elif layout.background is None:
        logits = np.vstack([each.scores.take(probe.raw_on_the_image[each.scores.value]) for each in levels])
        chosen["background"] = background_of(logits, level.activation, names, _usual_background(level, probe))
    if level.activation != "none" and (level.activation == "sigmoid") != (chosen["background"] == "none"):
        detail = f"The scores {level.scores.value!r} come from a {level.activation}, which that `layout` contradicts."
        raise InvalidSpec(detail, "shape_mismatch")
    return layout.model_copy(update=chosen)


def _usual_matching(layout: DetectorLayout, levels: list[Level], probe: DecoderProbe, model: OnnxFile) -> Matching:
    needs_no_nms = probe.decoder.picks_without_nms or model.metadata.get("end2end") == "True"
    if needs_no_nms or probe.is_of_queries(levels[0].scores):
        return "one_to_one"
    return "aligned" if layout.background == "none" else "overlap"


def _usual_background(level: Level, probe: DecoderProbe) -> Background:
    """SSD's is first, and DETR's last. DETR's successors, whose queries each have their own anchor, have none."""
    if not probe.is_of_queries(level.scores):
        return "first"
    anchors = level.boxes.take(probe.at_zero[level.boxes.value])
    return "last" if level.activation == "softmax" or (anchors == anchors[0]).all() else "none"


def _given_layout(model: OnnxFile, loss: Loss) -> DetectorLayout:
    """The loss's layout. What it leaves open is as the model was last trained, unless the two cannot go together."""
    given, recorded = loss.layout or DetectorLayout(), _recorded_layout(model)
    if given.decoding:
        recorded = recorded.model_copy(update=dict.fromkeys(_OF_THE_BOXES))
    try:
        return DetectorLayout(**recorded.model_dump(exclude_none=True) | given.model_dump(exclude_none=True))
    except ValidationError:
        return given


def _recorded_layout(model: OnnxFile) -> DetectorLayout:
    """The layout that the model was last trained with, or an open one."""
    try:
        return DetectorLayout.model_validate(json.loads(model.metadata.get(LAYOUT_KEY, "{}")))
    except (ValueError, ValidationError, RecursionError):
        return DetectorLayout()


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names
