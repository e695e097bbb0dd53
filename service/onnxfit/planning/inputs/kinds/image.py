"""Turns columns of image files into the arrays that a model takes."""

import math
from dataclasses import asdict

import numpy as np
from pydantic import ValidationError

from onnxfit.data.binding import columns_of
from onnxfit.data.images.decoded import DecodedImages
from onnxfit.data.images.transform import ImageTransform
from onnxfit.data.lazy import Column, FileColumn, LazyColumn, blocks, is_annotation
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, recorded
from onnxfit.planning.inputs.kinds.base import FileKind, Preparation, Prepared, recorded_preprocess
from onnxfit.planning.inputs.kinds.image_settings import ImageResolver, inherit
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Image, JobSpec


class ImageKind(FileKind[Image]):
    """Image files are decoded, resized and normalised for the input that they feed, a batch at a time."""

    name = "image"
    default_settings = Image(kind="image")

    def as_input(
        self, column: str, files: FileColumn, settings: Image, model_input: TensorInfo, job: Preparation
    ) -> tuple[LazyColumn, Image]:
        settings = inherit(settings, _recorded(job.model, model_input.name, column))
        resolver = ImageResolver(column, settings, model_input, files.facts["shape"], _takes_bgr(job.model))
        transform = resolver.transform()
        return DecodedImages(files, transform, resolver.dtype()), _as_spec(column, transform, settings)

    def could_take(self, info: TensorInfo) -> bool:
        return len(info.shape or ()) == 4

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        data = super().prepare(data, job)
        for name, column in data.dataset.columns.items():
            if isinstance(column, DecodedImages) and column.transform.moves:
                _refuse_positions(name, math.prod(column.transform.crop), job.spec, data)
        return data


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
    targets = [columns_of(target) for target in data.roles.loss_targets]
    # A graph with a loss of its own takes its targets as inputs.
    if any(loss.target_type == "none" for loss in spec.losses):
        fed = map(columns_of, data.roles.sources(dataset).values())
        targets += [[name for name in names if not isinstance(dataset.columns[name], DecodedImages)] for names in fed]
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
