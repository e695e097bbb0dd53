"""Recognises a job of reading speech or lines of text: texts as the target of a model with frames and an alphabet."""

from onnxfit.data.binding import column_like
from onnxfit.data.categories import text_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Column, FileColumn, TextColumn, blocks
from onnxfit.data.transcripts import TRANSCRIPT_NAMES
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of, outputs_of
from onnxfit.planning.inputs.kinds.base import ColumnKind, Preparation, Prepared
from onnxfit.planning.inputs.roles import TARGET_NAMES
from onnxfit.spec import JobSpec, Loss
from onnxfit.targets.transcripts.listings import Listing, listing_for, own_listing
from onnxfit.transformer_names import INPUT_IDS

Shape = list[int | str | None]


class TranscriptKind(ColumnKind):
    """It only fills in the loss and its target. The loss spells the texts, once it knows its output's classes."""

    def recognise(self, job: Preparation, dataset: ColumnDataset) -> JobSpec:
        spec, model = job.spec, job.model
        losses = []
        for loss in spec.losses:
            if loss.kind == "ctc" or (loss.kind is None and _outputs_with_frames(spec, model, loss.output)):
                loss = _recognised(loss, spec, model, dataset)
            losses.append(loss)
        if not any(loss.kind == "ctc" for loss in losses):
            return spec
        return spec.model_copy(update={"losses": losses, "inputs": spec.inputs or _only_the_images(model, dataset)})

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        return data


def _only_the_images(model: OnnxFile, dataset: ColumnDataset) -> dict[str, str]:
    """Bind a single input to a table's one column of images. Its other columns, such as the writer, are no features."""
    files = {name: column for name, column in dataset.columns.items() if isinstance(column, FileColumn)}
    images, inputs = [name for name, column in files.items() if column.kind == "image"], inputs_of(model)
    return {inputs[0].name: images[0]} if len(images) == len(inputs) == 1 else {}


def _recognised(loss: Loss, spec: JobSpec, model: OnnxFile, dataset: ColumnDataset) -> Loss:
    """Return the loss as `ctc` with its target, if that is what it is."""
    named = loss.target or spec.target or _usual_target(spec, dataset)
    if isinstance(named, list) and len(named) == 1:
        (named,) = named
    target = column_like(dataset, named) if isinstance(named, str) else None
    if target is None:
        return loss
    recognised = loss.model_copy(update={"kind": "ctc", "target": loss.target or (None if spec.target else target)})
    if loss.kind == "ctc":
        return recognised
    if recognised.foreign_field() or dataset.columns[target].dtype.kind == "O":
        return loss
    if spec.head and (spec.head.kind == "add" or not own_listing(model)):  # such a head is a classifier's
        return loss
    listing = listing_for(model, None if spec.head else loss.classes or spec.classes)
    shapes = _outputs_with_frames(spec, model, loss.output)
    if listing is None:  # the loss will ask for one
        return recognised if _lacks_only_its_alphabet(spec, dataset, target, shapes) else loss
    if not any(_could_be_classes(listing, shape) for shape in shapes):
        return loss
    return recognised if _spells(model, listing, dataset.columns[target]) else loss


def _outputs_with_frames(spec: JobSpec, model: OnnxFile, output: str | None) -> list[Shape]:
    """The declared shapes of the outputs that may have frames, in a model that takes a signal.

    A streaming model's frames are its calls. An inner tensor has no declared shape.
    """
    inputs = inputs_of(model)
    takes_tokens = any(INPUT_IDS in info.name for info in inputs)  # its mask or its cache may be of floats
    if takes_tokens or not any("float" in info.dtype or info.dtype in ("uint8", "int16") for info in inputs):
        return []
    shapes = [info.shape or [] for info in outputs_of(model) if output in (None, info.name)] or [[]]
    if spec.state is not None:
        return shapes
    return [shape for shape in shapes if not shape or (len(shape) > 2 and len(shape) - shape.count(1) in (2, 3))]


def _usual_target(spec: JobSpec, dataset: ColumnDataset) -> str | None:
    """Find the texts by their column's name, or as the only text beside files."""
    ignored = {column_like(dataset, name) for name in spec.ignore} | dataset.part_columns
    # Beside a column of texts, `label` is rather a class or a speaker.
    for name in ("target", *TRANSCRIPT_NAMES, *TARGET_NAMES):
        if (column := column_like(dataset, name)) and column not in ignored:
            return column
    usable = {name: column for name, column in dataset.columns.items() if name not in ignored}
    others = [name for name, column in usable.items() if not isinstance(column, FileColumn)]
    if len(others) > 1:
        others = [name for name in others if isinstance(usable[name], TextColumn)]
    return others[0] if len(others) == 1 and len(usable) > 1 else None


def _lacks_only_its_alphabet(spec: JobSpec, dataset: ColumnDataset, target: str, shapes: list[Shape]) -> bool:
    """Whether a model with frames is given images or clips with transcripts, and nothing else that it could learn."""
    files = [column for column in dataset.columns.values() if isinstance(column, FileColumn)]
    has_other_target = spec.target or spec.head or any(column_like(dataset, name) for name in TARGET_NAMES)
    has_frames = any(len(shape) == 3 for shape in shapes)
    return len(files) == 1 and target.casefold() in TRANSCRIPT_NAMES and has_frames and not has_other_target


def _spells(model: OnnxFile, listing: Listing, values: Column) -> bool:
    """Whether the model's classes are an alphabet, and the target holds what is spelt with it."""
    if values.size > len(values):  # with a label for each frame, it is a classifier's target
        frames = {size for info in outputs_of(model) for size in (info.shape or [])[1:]}
        is_a_list = values.ndim == 2 and values.dtype.kind in "iuU" and values.shape[1] not in frames
        return is_a_list and own_listing(model) is not None
    return own_listing(model) is not None or _is_an_alphabet_for(listing, values)


def _could_be_classes(listing: Listing, shape: Shape) -> bool:
    """Whether an output may have a class for each symbol. An encoder's folder may hold its decoder's vocabulary."""
    sizes = [size for size in shape if isinstance(size, int) and size > 1]
    return not sizes or any(map(listing.fits, sizes))


def _is_an_alphabet_for(listing: Listing, values: Column) -> bool:
    """Whether a list of classes has a blank or is of characters, and some row has more than one class's name."""
    names = set(map(str, listing.symbols))
    if listing.named_blank is None and 2 * sum(len(name) == 1 for name in names) <= len(names):
        return False
    if values.dtype.kind != "U":  # numbers that could be positions among the classes are taken for those
        if not any(name.isdigit() for name in names):
            return False
        names.update(map(str, range(len(listing.symbols))))
    return any(not names.issuperset(map(text_of, block.ravel().tolist())) for _, block in blocks(values))
