"""Turns columns of image files into the arrays that a model takes."""

import math
from dataclasses import asdict, replace

import numpy as np
from pydantic import ValidationError

from onnxfit.data.binding import columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.images.decoded import DecodedImages
from onnxfit.data.images.transform import Transform
from onnxfit.data.lazy import Column, ImageFiles, blocks
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, recorded
from onnxfit.planning.inputs.columns import columns_apart, ignored_columns, sources_of, target_of
from onnxfit.planning.inputs.image_settings import Settling, inherit
from onnxfit.planning.inputs.preprocessing import Prepared, recorded_preprocess
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Image, JobSpec, Preprocess


def decode(given: Prepared, model: OnnxFile) -> Prepared:
    """A column of images that nothing uses stays as it is."""
    spec, dataset = given.spec, given.dataset
    asked = _asked(spec, dataset)
    ignored = ignored_columns(spec, dataset)
    if both := ignored.intersection(asked):
        raise InvalidSpec(f"The column {listed(both)} is in both `preprocess` and `ignore`.")
    files = {name: each for name, each in dataset.columns.items() if isinstance(each, ImageFiles)}
    if not (files := {name: each for name, each in files.items() if name not in ignored}):
        return given
    takers = _takers(spec, model, dataset, list(files))
    preprocess: dict[str, Preprocess] = {
        name: each for name, each in spec.preprocess.items() if not isinstance(each, Image)
    }
    columns = dict(dataset.columns)
    for name, column in files.items():
        if info := takers.get(name):
            settings = inherit(asked.get(name, Image(kind="image")), _recorded(model, info.name, name))
            settling = Settling(name, settings, info, column.facts["shape"], _takes_bgr(model))
            transform = settling.transform()
            columns[name] = DecodedImages(column, transform, settling.dtype())
            preprocess[name] = _as_spec(name, transform, settings)
        elif name in asked or name in columns_apart(spec, dataset):
            raise InvalidSpec(
                f"Column {name!r} holds image files, which can only be an input, but it feeds none. Bind it in "
                f"`inputs` to one of {listed(model.program.graph.inputs)}.",
                "unbound_input",
            )
    decoded = ColumnDataset(columns)
    for name, each in columns.items():
        if isinstance(each, DecodedImages) and each.transform.varies:
            _refuse_positions(name, math.prod(each.transform.crop), spec, model, decoded)
    return replace(given, spec=spec.model_copy(update={"preprocess": preprocess}), dataset=decoded)


def _takes_bgr(model: OnnxFile) -> bool:
    """By ONNX's own metadata for images, in which letter case does not count."""
    entries = {key.lower(): value.lower() for key, value in model.metadata.items()}
    return entries.get("image.bitmappixelformat") == "bgr8"


def _asked(spec: JobSpec, dataset: ColumnDataset) -> dict[str, Image]:
    asked = {}
    for key, settings in spec.preprocess.items():
        if isinstance(settings, Image):
            name = find_column(dataset, key, "preprocess")
            if not isinstance(dataset.columns[name], ImageFiles):
                raise InvalidSpec(
                    f"`preprocess` takes the column {name!r} for images, but it holds no image files. Arrays go to the "
                    "model as they are. For files, upload a zip or a tar.",
                    "type_mismatch",
                )
            if name in asked:
                raise InvalidSpec(f"`preprocess` has two entries for the column {name!r}.")
            asked[name] = settings
    return asked


def _takers(spec: JobSpec, model: OnnxFile, dataset: ColumnDataset, names: list[str]) -> dict[str, TensorInfo]:
    """The input that each column of images feeds."""
    as_arrays = ColumnDataset(dataset.columns | dict.fromkeys(names, np.broadcast_to(0, (dataset.rows, 1, 1, 1))))
    inputs = inputs_of(model)
    sources = sources_of(spec, model, as_arrays, [each.name for each in inputs])
    takers = {name: each for each in reversed(inputs) for name in columns_of(sources.get(each.name))}
    # With inputs that the loss does not need, binding settles only later which one is left for the images.
    left = [each for each in inputs if each.name not in sources and len(each.shape or ()) == 4]
    if len(left) == len(names) == 1 and names[0] not in columns_apart(spec, dataset):
        takers.setdefault(names[0], left[0])
    return takers


def _recorded(model: OnnxFile, input_name: str, column: str) -> Image | None:
    """What this input last got, whatever its column was called then."""
    entries = recorded_preprocess(model)
    found = (entries.get(str(name)) for name in recorded(model, INPUTS_KEY).get(input_name, [column]))
    return next((each for each in found if isinstance(each, Image)), None)


def _as_spec(column: str, transform: Transform, settings: Image) -> Image:
    try:
        return Image.model_validate({"kind": "image", "preset": settings.preset, **asdict(transform)})
    except ValidationError:
        detail = f"The images of {column!r} would be too large, at {list(transform.crop)}. Set a smaller `resize`."
        raise InvalidSpec(detail, "shape_mismatch") from None


def _refuse_positions(column: str, pixels: int, spec: JobSpec, model: OnnxFile, dataset: ColumnDataset) -> None:
    """A mask, a box or a key point would stay in place while its image moves."""
    targets = [columns_of(target_of(loss, spec, dataset)) for loss in spec.losses]
    # A graph with a loss of its own takes its targets as inputs.
    if any(loss.target_type == "none" for loss in spec.losses):
        fed = map(columns_of, sources_of(spec, model, dataset, model.program.graph.inputs).values())
        targets += [[name for name in names if not isinstance(dataset.columns[name], DecodedImages)] for names in fed]
    for names in targets:
        if not _are_labels_or_one_number([dataset.columns[name] for name in names], pixels):
            raise InvalidSpec(
                f"`flip` and `random_crop` move what the images of {column!r} show, but the target {listed(names)} may "
                "hold positions, such as a mask, a box or key points. Leave them out: they need labels, or a single "
                "number, for each row.",
                "target_has_positions",
            )


def _are_labels_or_one_number(columns: list[Column], pixels: int) -> bool:
    values = sum(math.prod(each.shape[1:]) for each in columns)
    if values <= 1:
        return True
    if values >= pixels or any(each.ndim > 2 or each.dtype.kind not in "biuf" for each in columns):
        return False
    return all(((block == 0) | (block == 1) | np.isnan(block)).all() for each in columns for _, block in blocks(each))
