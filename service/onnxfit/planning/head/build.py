"""Gives the model a new head, or LoRA's nodes. The job goes on from the edited file, as if that were the upload."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx import inliner

from onnxfit.data.binding import columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile, StoredModel
from onnxfit.graph.interface import BLANK_KEY, Label
from onnxfit.graph.outputs.class_lists import classes_of, record_classes, renew_exporters_lists
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.graph.weights import Weight, find_weights
from onnxfit.planning.head.add import add_head
from onnxfit.planning.head.alphabet import choose_alphabet, renew_characters
from onnxfit.planning.head.classes import HeadTarget, choose_classes, numbered_classes
from onnxfit.planning.head.detector import detector_classes, with_classes
from onnxfit.planning.head.editing import GraphEditor
from onnxfit.planning.head.last_layer import find_last_layer
from onnxfit.planning.head.lora_nodes import add_adapters
from onnxfit.planning.head.new_classes import NewHead
from onnxfit.planning.head.replace import LayerReplacement
from onnxfit.planning.head.sample import HeadSample, check_edited, take_sample
from onnxfit.planning.head.segmenter import SegmenterHead, choose_segmenter_head
from onnxfit.planning.head.site import AddSite, ReplaceSite, choose_site
from onnxfit.planning.inputs.kinds.base import Prepared
from onnxfit.planning.weight_patterns import matching, pick_matrices
from onnxfit.spec import Columns, Head, JobSpec, Lora, Loss
from onnxfit.targets.detectors.classes import classes_for_a_head, holds_boxes, place_of, without_background
from onnxfit.targets.detectors.detector import find_detector, input_size
from onnxfit.targets.detectors.probe import detector_results, probe_decoder
from onnxfit.transformer_names import without_cache_outputs


@dataclass(frozen=True)
class StartingModel:
    """The model that training starts from."""

    source: StoredModel
    model: OnnxFile
    head: Head | None  # with every choice made
    losses: list[Loss]  # the spec's, with the head's output named in one of them
    head_weights: list[str]
    new_head: NewHead | None = None
    lora_factors: dict[str, str] = field(
        default_factory=dict
    )  # of adapters that were added as nodes, with their matrix

    def head_to_train(self, weights: Mapping[str, Weight], freeze: list[str]) -> list[str]:
        """List the head's weights that train.

        Only a pattern that starts with `head` freezes the head, so that `*` freezes all the rest.
        """
        patterns = [pattern for pattern in freeze if pattern.startswith("head")]
        frozen = {name for pattern in patterns for name in matching(weights, pattern, "freeze")}
        return [name for name in self.head_weights if name not in frozen]


def starting_model(spec: JobSpec, source: StoredModel, model: OnnxFile, data: Prepared, scratch: Path) -> StartingModel:
    """The uploaded model, or a copy of it with the head and the nodes that the spec asks for."""
    start = StartingModel(source, model, None, spec.losses, [])
    try:
        if spec.head:
            start = _with_head(spec, spec.head, source, model, data, scratch)
    except ReferenceRunFailed as failure:
        raise InvalidSpec(f"The model does not run on the first rows of this data: {failure}", "model_fails") from None
    if spec.lora and not spec.lora.merge:
        start = _with_lora_nodes(spec, spec.lora, start, scratch)
    return start


def _with_lora_nodes(spec: JobSpec, lora: Lora, start: StartingModel, scratch: Path) -> StartingModel:
    weights = find_weights(start.model.program)
    picked = pick_matrices(lora, start.model.program, weights, spec.freeze)
    whole = start.source.read()
    matrices = {name: weights[name] for name in picked if name not in start.head_weights}
    factors = add_adapters(whole, start.model, matrices, lora, spec.seed)
    source = start.source.with_graph(whole.proto, scratch)
    return replace(start, source=source, model=source.open(), lora_factors=factors)


def _with_head(
    spec: JobSpec, head: Head, source: StoredModel, model: OnnxFile, data: Prepared, scratch: Path
) -> StartingModel:
    """Choose the head's place and classes, edit a copy of the model, and check that the copy runs."""
    if head.kind != "add" and _ends_in_a_function(model):
        source = source.with_graph(inliner.inline_local_functions(source.read().proto), scratch)
        model = source.open()
    loss = _loss_of_head(spec, head, model)
    target = _target(data.roles.loss_targets[spec.losses.index(loss)], data.dataset)
    if holds_boxes(data.dataset, target.columns):
        return _with_detector_head(spec, head, loss, source, model, data, scratch)
    outputs = _outputs(head, loss, model)
    sample, outputs = take_sample(data, model, outputs, target)
    target = replace(target, steps=sample.steps)
    if loss.kind == "ctc":
        site = choose_site(_for_frames(head, model, outputs), model, outputs, sample, target)
        return _with_alphabet_head(spec, head, loss, source, model, site, sample, target, scratch)
    if target.mask_classes is not None and head.kind != "add":
        segmenter = choose_segmenter_head(head, model, outputs, sample, target, _given_classes(spec, head, loss))
        return _with_segmenter_head(spec, segmenter, loss, source, sample, scratch)
    if head.one_channel is not None:
        raise InvalidSpec("`head.one_channel` is only for a segmenter whose target is a column of mask files.")
    site = choose_site(head, model, outputs, sample, target)
    classes = choose_classes(target, site.positions, _given_classes(spec, head, loss))

    whole = source.read()
    known, numbered = _known_classes(head, model, site, classes)
    output, weights = _edit(whole, model, site, known, classes, spec.seed)
    names = [str(label) for label in known or ()]
    kept = tuple(place for place, label in enumerate(classes) if str(label) in names)
    if not kept and target.holds_labels_at(site.positions):
        choose_classes(target, site.positions, None)  # with no class to stand beside, a single one is refused
    source, edited = _stored_and_checked(whole, source, model, sample, scratch)
    if loss.output and output != loss.output and not (isinstance(site, ReplaceSite) and loss.output in site.tail.axes):
        raise InvalidSpec(f"The new head's output is {output!r}, but no loss is taken on it. Name that in `losses`.")

    if isinstance(site, AddSite):
        chosen = Head(kind="add", output=site.output, pooling=site.pooling, classes=classes, numbered=numbered)
        replaced = None
    else:
        chosen = Head(kind="replace", output=site.output, pooling=None, classes=classes, numbered=numbered)
        replaced = site.layer
    losses = _losses_with(spec, loss, output=loss.output or output)
    new_head = NewHead(spec.losses.index(loss), replaced, weights, kept)
    return StartingModel(source, edited, chosen, losses, weights, new_head)


def _with_detector_head(
    spec: JobSpec, head: Head, loss: Loss, source: StoredModel, model: OnnxFile, data: Prepared, scratch: Path
) -> StartingModel:
    """Edit a copy of a detector, whose scores may come from several layers, and check that the copy runs."""
    if head.kind == "add":
        raise InvalidSpec("A detector's head replaces its layers of scores, so it takes no `add` and no `pooling`.")
    place = spec.losses.index(loss)
    target = _target(data.roles.loss_targets[place], data.dataset)
    learned = {name for name, weight in find_weights(model.program).items() if not weight.fixed_because}
    sample, _ = take_sample(data, model, detector_results(model, learned), target)
    probe = probe_decoder(model, learned, sample.feeds, sample.rows)
    detector = find_detector(model, probe, loss, input_size(data.preprocess))
    background = detector.layout.background
    given = head.classes or without_background(loss.classes or spec.classes or [], background) or None
    classes = detector_classes(given, classes_for_a_head(data.dataset, target.columns[0]))
    known = detector.classes or numbered_classes(head, classes, detector.class_count) or []

    whole, weights, names = with_classes(source, model, detector, probe, known, classes, spec.seed)
    source, edited = _stored_and_checked(whole, source, model, sample, scratch)

    chosen = Head(kind="replace", output=detector.reading.output, classes=classes, numbered=head.numbered)
    losses = _losses_with(
        spec, loss, boxes=detector.boxes, scores=detector.scores, layout=detector.layout, classes=names
    )
    numbered = enumerate(classes, start=int(background == "first"))
    kept = tuple(position for position, label in numbered if place_of(label, known) is not None)
    return StartingModel(source, edited, chosen, losses, weights, NewHead(place, None, weights, kept))


def _for_frames(head: Head, model: OnnxFile, outputs: list[str]) -> Head:
    """Settle a recogniser's head: it replaces a last layer if there is one, and never pools the frames."""
    if head.kind == "add" or not (head.kind or any(find_last_layer(model.program, name) for name in outputs)):
        return head.model_copy(update={"kind": "add", "pooling": "none"})
    return head.model_copy(update={"kind": "replace"})


def _with_alphabet_head(
    spec: JobSpec,
    head: Head,
    loss: Loss,
    source: StoredModel,
    model: OnnxFile,
    site: ReplaceSite | AddSite,
    sample: HeadSample,
    target: HeadTarget,
    scratch: Path,
) -> StartingModel:
    """Edit a copy of a recogniser for another alphabet, and check that the copy runs."""
    layer, old_count = None, None
    if isinstance(site, ReplaceSite):
        layer, old_count = site.layer, site.shapes[site.layer.scores][site.layer.axis]
    texts = target.dataset.columns[target.columns[0]]
    alphabet = choose_alphabet(model, old_count, _given_classes(spec, head, loss), loss, texts)

    whole = source.read()
    output, weights = _edit(whole, model, site, alphabet.known, alphabet.classes, spec.seed)
    whole.set_metadata({BLANK_KEY: json.dumps({output: [alphabet.blank]})})
    renew_characters(whole, alphabet)
    source, edited = _stored_and_checked(whole, source, model, sample, scratch)

    chosen = Head(kind="replace", output=site.output, classes=alphabet.classes)
    if layer is None:
        chosen = Head(kind="add", output=site.output, classes=alphabet.classes, pooling="none")
    losses = _losses_with(spec, loss, output=loss.output or output, classes=alphabet.classes, blank=alphabet.blank)
    known = set(alphabet.known or ())
    kept = tuple(place for place, symbol in enumerate(alphabet.classes) if symbol in known)
    return StartingModel(
        source, edited, chosen, losses, weights, NewHead(spec.losses.index(loss), layer, weights, kept)
    )


def _with_segmenter_head(
    spec: JobSpec, head: SegmenterHead, loss: Loss, source: StoredModel, sample: HeadSample, scratch: Path
) -> StartingModel:
    """Edit a copy of a segmenter, and check that the copy runs."""
    whole = source.read()
    weights = head.put_into(whole, spec.seed)
    source, edited = _stored_and_checked(whole, source, head.model, sample, scratch)
    losses = _losses_with(spec, loss, output=loss.output or head.output)
    new_head = NewHead(spec.losses.index(loss), head.layers[0], weights, head.kept)
    return StartingModel(source, edited, head.spec, losses, weights, new_head)


def _stored_and_checked(
    whole: OnnxFile, source: StoredModel, original: OnnxFile, sample: HeadSample, scratch: Path
) -> tuple[StoredModel, OnnxFile]:
    """Store the edited graph of `whole`, open it as an upload is opened, and check that it runs."""
    source = source.with_graph(whole.proto, scratch)
    edited = source.open()
    check_edited(edited, original, sample)
    return source, edited


def _losses_with(spec: JobSpec, loss: Loss, **fields: object) -> list[Loss]:
    """List the spec's losses, with these fields filled in for the one that trains the head."""
    return [loss.model_copy(update=fields) if other is loss else other for other in spec.losses]


def _known_classes(
    head: Head, model: OnnxFile, site: ReplaceSite | AddSite, classes: list[Label]
) -> tuple[list[Label] | None, bool]:
    """The classes of the layer that is replaced, and whether they are only taken to be 0, 1, 2 and so on."""
    if isinstance(site, AddSite):
        return None, False
    count = max(2, site.shapes[site.layer.scores][site.layer.axis])
    outputs = [site.output, *(name for name in model.program.graph.outputs if name in site.tail.axes)]
    if named := next(filter(None, (classes_of(model, name) for name in outputs)), None):
        if len(named) != count:
            return None, False
        return named, False
    numbers = numbered_classes(head, classes, count)
    return numbers, numbers is not None


def _edit(
    whole: OnnxFile,
    model: OnnxFile,
    site: ReplaceSite | AddSite,
    known: list[Label] | None,
    classes: list[Label],
    seed: int,
) -> tuple[str, list[str]]:
    """Put the head into `whole`. Returns the output that has the head's scores, and the head's weights."""
    editor = GraphEditor(whole.proto)
    if isinstance(site, AddSite):
        output, weights = add_head(editor, site.output, site.features, site.pooling, site.mask, len(classes), seed)
        record_classes(whole, [output], classes)
        return output, weights
    outputs = [name for name in model.program.graph.outputs if name in site.tail.axes]
    weights = LayerReplacement(model, editor, site.layer, site.tail, site.shapes, known, classes, seed).apply()
    record_classes(whole, outputs, classes)
    renew_exporters_lists(whole, site.shapes[site.layer.scores][site.layer.axis], classes)
    return site.output, weights


def _ends_in_a_function(model: OnnxFile) -> bool:
    """Whether a last layer, or a step after it, lies where the main graph cannot be edited."""
    program = model.program
    calls = {(function.domain, function.name) for function in model.proto.functions}
    called = {name for node in model.proto.graph.node if (node.domain, node.op_type) in calls for name in node.output}
    if not called:
        return False
    for output in program.graph.outputs:
        if layer := find_last_layer(program, output):
            nodes = program.graph.pruned([output]).nodes
            if any(called.intersection(node.outputs) for node in nodes[nodes.index(layer.node) :]):
                return True
    return False


def _loss_of_head(spec: JobSpec, head: Head, model: OnnxFile) -> Loss:
    """Pick the loss that trains the head: one on a new output, then one on the head's, then one that names none."""
    old = model.program.graph.outputs

    def rank(loss: Loss) -> tuple[bool, ...]:
        is_new = loss.output is not None and loss.output not in old
        return is_new, head.kind != "add" and loss.output == head.output, loss.output is None

    return max(spec.losses, key=rank)


def _target(columns: Columns | None, dataset: ColumnDataset) -> HeadTarget:
    if not (names := columns_of(columns)):
        raise InvalidSpec(
            f"A head needs labels. Name their column in `target`. The dataset has {listed(dataset.columns, 30)}.",
            "unknown_column",
        )
    return HeadTarget(dataset, names)


def _outputs(head: Head, loss: Loss, model: OnnxFile) -> list[str]:
    """List the outputs that could take the head."""
    outputs = model.program.graph.outputs
    if head.output is not None and head.output not in outputs:
        detail = f"`head.output` names {head.output!r}, but the model's outputs are {listed(outputs)}."
        raise InvalidSpec(detail, "unknown_output")
    if (named := head.output or loss.output) and named in outputs:
        return [named]
    return without_cache_outputs(outputs)


def _given_classes(spec: JobSpec, head: Head, loss: Loss) -> list[Label] | int | None:
    """Read the head's classes, or their number, from wherever the spec gives them."""
    shares_the_target = len(spec.losses) == 1 or loss.target in (None, spec.target)
    others = loss.classes or None
    if not others and shares_the_target:
        others = spec.classes
    if others and head.classes not in (None, others, len(others)):
        raise InvalidSpec("`head.classes` and `classes` differ. Give only one of them.")
    return others or head.classes
