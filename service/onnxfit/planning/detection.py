"""Wires a loss on boxes to a detector. It reads values from inside the graph, so no single output is chosen for it."""

from dataclasses import replace

import numpy as np

from onnxfit.data import boxes
from onnxfit.data.binding import columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.gradient_flow import downstream
from onnxfit.planning.findings import Findings
from onnxfit.planning.inputs.kinds.base import Prepared
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.runtime.batches import feeds_for
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Loss
from onnxfit.targets.detectors.classes import BoxFeed, holds_boxes, matched, of_objects, with_background
from onnxfit.targets.detectors.detector import Detector, find_detector, input_size
from onnxfit.targets.detectors.probe import detector_results, probe_decoder
from onnxfit.targets.probing import probe_readings
from onnxfit.targets.terms import LossTerm


def is_on_boxes(loss: Loss, dataset: ColumnDataset) -> bool:
    """Whether a loss, whose target is filled in, is a detector's. Any other kind on boxes is refused."""
    if not holds_boxes(dataset, columns_of(loss.target)):
        return False
    if loss.kind not in (None, "detection"):
        raise InvalidSpec(f"The target {loss.target!r} holds boxes, which `{loss.kind}` cannot take.", "type_mismatch")
    return True


def detection_term(
    loss: Loss, trainability: Trainability, binding: Binding, data: Prepared, findings: Findings, place: int
) -> LossTerm:
    """Find the detector's boxes and scores, and match the data's classes to them. `place` is the loss's."""
    model, dataset, size = trainability.model, data.dataset, input_size(data.preprocess)
    loss = loss.model_copy(update={"kind": "detection"})
    if field := loss.foreign_field():
        raise InvalidSpec(f"The loss on the boxes is `detection`, which takes no `{field}`.")

    def find() -> tuple[Detector, bool]:
        count = binding.fixed_rows or 1
        first = {name: feed.take(dataset, np.zeros(count, np.int64)) for name, feed in binding.rows.items()}
        probe = probe_decoder(model, trainability.learned, feeds_for(first, binding, count), count)
        detector = find_detector(model, probe, loss, size)
        probed = probe_readings(model, [detector.reading], binding, dataset)
        if not probed or probed[0].row_shape != (len(detector.anchors), detector.width):
            raise InvalidSpec("The model's boxes and scores do not come image by image.", "shape_mismatch")
        return detector, probed[0].needs_single_rows

    detector, needs_single_rows = findings.recall(["detector", place], tuple[Detector, bool], find)
    background = detector.layout.background
    known = detector.classes
    if loss.classes and not (known := of_objects(loss.classes, detector.class_count, background)):
        detail = (
            f"`classes` has {len(loss.classes)} names, but the model has {detector.class_count} classes of objects."
        )
        raise InvalidSpec(f'{detail} To give it other classes, add "head": {{}}.', "unknown_class")
    (column,) = columns_of(loss.target)
    classes, places = matched(known, detector.class_count, dataset, column)
    positions = (boxes.NO_OBJECT if place is None else place + (background == "first") for place in places)

    term = LossTerm(loss, detector.reading, (len(detector.anchors), detector.width), needs_single_rows)
    return replace(term, detector=detector, target=BoxFeed(column, tuple(positions))).choosing(
        _other_results(trainability, detector),
        output=detector.reading.output,
        name=loss.name or detector.reading.output[:200],
        boxes=detector.boxes,
        scores=detector.scores,
        layout=detector.layout,
        classes=with_background(classes, background),
    )


def _other_results(trainability: Trainability, detector: Detector) -> Notice | None:
    """Warn if the model also gives masks or key points, which boxes cannot teach."""
    program = trainability.program
    read = {name for node in trainability.part([detector.reading]).graph.nodes for name in node.outputs}
    others = [name for name in detector_results(trainability.model, trainability.learned) if name not in read]
    if not others:
        return None
    after = downstream(program, others)
    outputs = listed(name for name in program.graph.outputs if name in after)
    detail = (
        f"Besides boxes and scores, the model computes other results for {outputs}, such as masks or key points. "
        "Boxes cannot teach those, and they get worse as the layers before them change."
    )
    return Notice(code="outputs_untrained", detail=detail)
