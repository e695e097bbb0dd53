"""Turns columns of image files into the arrays that a model takes."""

import math
from dataclasses import asdict, replace

import numpy as np
from pydantic import ValidationError

from onnxfit.data import boxes
from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.images.decoded import DecodedImages, PlacedColumn
from onnxfit.data.images.lines import DecodedLines
from onnxfit.data.images.placed_columns import RealPixels
from onnxfit.data.images.transform import ImageTransform
from onnxfit.data.lazy import Column, FileColumn, LazyColumn, blocks, is_annotation
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, recorded
from onnxfit.planning.inputs.kinds.annotations import annotations_in
from onnxfit.planning.inputs.kinds.base import FileKind, Preparation, Prepared, recorded_preprocess
from onnxfit.planning.inputs.kinds.image_defaults import published_for
from onnxfit.planning.inputs.kinds.image_lines import settings_for_lines
from onnxfit.planning.inputs.kinds.image_settings import ImageResolver, image_input, inherit
from onnxfit.planning.inputs.kinds.image_size import fitted_settings, with_size_for_whole_images
from onnxfit.planning.inputs.kinds.text.choice import given_source
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Constant, Image, JobSpec

_PIXEL_MASK = "pixel_mask"  # transformers' name for it
_AUGMENTATION = {"flip", "random_crop", "random_scale", "random_shift", "brightness", "contrast", "saturation", "hue"}
# There are no flips and no other hues, since a class may be a side or a colour.
_USUAL_AUGMENTATION = {"random_scale": [0.8, 1.25], "random_shift": 0.1, "brightness": 0.2, "contrast": 0.2}


class ImageKind(FileKind[Image]):
    """Image files are decoded, resized and normalised for the input that they feed, a batch at a time."""

    name = "image"
    default_settings = Image(kind="image")

    def as_input(
        self, column: str, files: FileColumn, settings: Image, info: TensorInfo, data: Prepared, job: Preparation
    ) -> tuple[LazyColumn, Image]:
        """The spec's settings come first, then the model's record of its last training, then its makers' settings."""
        model, is_annotated = job.model, bool(annotations_in(data))
        known = _recorded(model, info.name, column)
        if known is None and (published := published_for(model)):
            taken = image_input(info, settings.layout)
            known = fitted_settings(published, taken, files, is_raw=info.dtype == "uint8")
        are_lines = any(loss.kind == "ctc" for loss in job.spec.losses) and not is_annotated
        if are_lines:
            settings = settings_for_lines(column, settings, known, info, files)
        else:
            settings = inherit(settings, known, is_annotated)
        if is_annotated:
            taken = image_input(info, settings.layout)
            settings = with_size_for_whole_images(settings, taken, files, model.program)
            settings = _with_usual_augmentation(settings, data, job.spec)
        resolver = ImageResolver(column, settings, info, files.facts["shape"], _takes_bgr(model), is_annotated)
        transform = resolver.transform()
        has_own_widths = are_lines and transform.fit == "line" and not image_input(info, transform.layout).width
        decoded = DecodedLines if has_own_widths else DecodedImages
        return decoded(files, transform, resolver.dtype()), _as_spec(column, transform, settings)

    def could_take(self, info: TensorInfo) -> bool:
        return len(info.shape or ()) == 4

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        if mask_input := self._open_pixel_mask(data, job):
            data = self._prepare_with_pixel_mask(data, job, mask_input)
        else:
            data = super().prepare(data, job)
        for name, column in data.dataset.columns.items():
            if isinstance(column, DecodedImages) and column.transform.moves:
                _refuse_positions(name, math.prod(column.transform.crop), job.spec, data)
        return data

    def _open_pixel_mask(self, data: Prepared, job: Preparation) -> TensorInfo | None:
        """Find an input that tells real pixels from padding, unless the spec or the data has values for it."""
        if not self._stored(data) or column_like(data.dataset, _PIXEL_MASK):
            return None
        if given_source(job.spec, _PIXEL_MASK) not in (None, _PIXEL_MASK):
            return None
        masks = (info for info in inputs_of(job.model) if info.name == _PIXEL_MASK and len(info.shape or ()) == 3)
        return next(masks, None)

    def _prepare_with_pixel_mask(self, data: Prepared, job: Preparation, mask_input: TensorInfo) -> Prepared:
        """Prepare the images, and make the column that feeds `mask_input` from their padding."""
        # A constant holds the column's place, so that the images go to the input that is left.
        given = {**data.roles.given_inputs, _PIXEL_MASK: Constant(value=1)}
        data = replace(data, roles=replace(data.roles, given_inputs=given))
        inputs_fed = self._inputs_fed(data, list(self._stored(data)))
        data = super().prepare(data, job)
        for name, images in data.dataset.columns.items():
            if isinstance(images, DecodedImages):
                sides = zip((mask_input.shape or [])[1:], images.transform.crop, strict=True)
                height, width = (declared if isinstance(declared, int) else side for declared, side in sides)
                dataset = ColumnDataset(data.dataset.columns | {_PIXEL_MASK: RealPixels(images, (height, width))})
                bound = {inputs_fed[name].name: name, **given, _PIXEL_MASK: _PIXEL_MASK}
                return replace(data, dataset=dataset, roles=replace(data.roles, given_inputs=bound))
        return data


def _with_usual_augmentation(settings: Image, data: Prepared, spec: JobSpec) -> Image:
    """Vary the images of a job on boxes, if its rate is `auto` and its spec says nothing of augmentation.

    Masks get none unasked. Resampling blurs their thin parts, which costs more than the variety gains.
    """
    targets = {name for target in data.roles.loss_targets for name in columns_of(target)}
    is_open = spec.optimizer.learning_rate == "auto" and _AUGMENTATION.isdisjoint(settings.model_fields_set)
    of_boxes = {name for name, files in annotations_in(data).items() if files.kind == boxes.KIND}
    if is_open and targets and targets <= of_boxes:
        return settings.model_copy(update=_USUAL_AUGMENTATION)
    return settings


def _takes_bgr(model: OnnxFile) -> bool:
    """Read the channel order from ONNX's own metadata for images, in which letter case does not count."""
    entries = {key.lower(): value.lower() for key, value in model.metadata.items()}
    return entries.get("image.bitmappixelformat") == "bgr8"


def _recorded(model: OnnxFile, input_name: str, column: str) -> Image | None:
    """Read the settings that this input was last trained with, whatever its column was called then."""
    entries = recorded_preprocess(model)
    candidates = (entries.get(str(name)) for name in recorded(model, INPUTS_KEY).get(input_name, [column]))
    return next((entry for entry in candidates if isinstance(entry, Image)), None)


def _as_spec(column: str, transform: ImageTransform, settings: Image) -> Image:
    try:
        return Image.model_validate({"kind": "image", "preset": settings.preset, **asdict(transform)})
    except ValidationError:
        detail = f"The images of {column!r} would be too large, at {list(transform.crop)}. Set a smaller `resize`."
        raise InvalidSpec(detail, "shape_mismatch") from None


def _refuse_positions(column: str, pixels: int, spec: JobSpec, data: Prepared) -> None:
    """Refuse to move images at random if a target is an array that may hold positions.

    Columns of boxes and of masks move with their images. Such an array would stay in place.
    """
    dataset = data.dataset
    by_loss = zip(spec.losses, data.roles.loss_targets, strict=True)
    targets = [columns_of(target) for loss, target in by_loss if loss.kind != "ctc"]
    # A graph with a loss of its own takes its targets as inputs.
    if any(loss.target_type == "none" for loss in spec.losses):
        fed = map(columns_of, data.roles.sources(dataset).values())
        targets += [[name for name in names if not isinstance(dataset.columns[name], PlacedColumn)] for names in fed]
    for names in targets:
        fixed = [name for name in names if not is_annotation(dataset.columns[name])]
        if not _are_labels_or_one_number([dataset.columns[name] for name in fixed], pixels):
            raise InvalidSpec(
                f"`flip`, `random_crop`, `random_scale` and `random_shift` move what the images of {column!r} show, "
                f"but the target {listed(fixed)} may hold positions, such as key points, which would stay in place. "
                "Leave them out, or upload boxes and masks as annotation files, which move with their images.",
                "target_has_positions",
            )


def _are_labels_or_one_number(columns: list[Column], pixels: int) -> bool:
    values = sum(math.prod(column.shape[1:]) for column in columns)
    if values <= 1:
        return True
    if values >= pixels or any(column.ndim > 2 or column.dtype.kind not in "biuf" for column in columns):
        return False
    for column in columns:
        for _, block in blocks(column):
            if not ((block == 0) | (block == 1) | np.isnan(block)).all():
                return False
    return True
