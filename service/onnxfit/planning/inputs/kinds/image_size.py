"""Chooses the size of a model's images where the spec does not: by its makers' settings, its graph and the images."""

from statistics import median_low

import numpy as np
from pydantic import ValidationError

from onnxfit.data.images.files import upright_size
from onnxfit.data.images.placement import Size
from onnxfit.data.lazy import FileColumn
from onnxfit.errors import InvalidSpec
from onnxfit.graph.ir import Program
from onnxfit.planning.inputs.kinds.image_defaults import Published
from onnxfit.planning.inputs.kinds.image_settings import ImageInput
from onnxfit.spec import Image

_IMAGES_MEASURED = 64
_LONGEST_SIDE = 1024  # that images with boxes or masks get unasked. A camera's own size would fit no batch in memory.
_GREATEST_STRIDE = 128
_STRIDED = ("Conv", "MaxPool", "AveragePool", "LpPool")
_RESAMPLING = ("Resize", "Upsample", "ConvTranspose", "DepthToSpace")


def fitted_settings(published: Published, taken: ImageInput, files: FileColumn, is_raw: bool) -> Image:
    """Turn the makers' settings into those for this input and these images. The input's fixed sides win.

    `is_raw` says that the input takes uint8 pixels, so the graph must do its own scaling.
    """
    fields = dict(published.fields)
    if taken.channels in (None, 3) and not taken.values:
        fields.setdefault("channels", "rgb")
    if is_raw:
        fields |= {"scale": None, "mean": None, "std": None}
    if published.limits:
        size = published.limits.size_for(_typical_size(files))
        # All images of a job get one size. Those of other proportions are padded, as in the makers' own batches.
        needs_padding = None in files.facts["shape"][:2] or _fixed(size, taken) != size
        fields |= {"resize": size, "crop": size, "fit": "letterbox" if needs_padding else None}
    if crop := fields.get("crop"):
        fields["crop"] = size = _fixed(crop, taken)
        fields["resize"] = _in_proportion(fields["resize"], crop, size)
    try:
        return Image.model_validate({"kind": "image", **fields})
    except ValidationError as error:
        raise InvalidSpec(
            f"The model's {published.source} gives a `{error.errors()[0]['loc'][0]}` that cannot be used for images. "
            "Give the model without it, and say in `preprocess` how to prepare them.",
            "invalid_config",
        ) from None


def with_size_for_whole_images(settings: Image, taken: ImageInput, files: FileColumn, program: Program) -> Image:
    """Choose a size that cuts nothing off, for images with boxes or masks, where the model leaves theirs free.

    It has the images' usual proportions, and sides that the model's layers can halve and double again.
    """
    is_settled = settings.crop or isinstance(settings.resize, list) or (settings.resize and settings.fit)
    if is_settled or taken.values or (taken.height and taken.width):
        return settings
    typical = _typical_size(files)
    factor = min(1, _LONGEST_SIDE / max(typical))
    if isinstance(settings.resize, int):
        factor = settings.resize / min(typical)
    stride = _total_stride(program)
    height, width = (max(1, round(side * factor / stride)) * stride for side in typical)
    return settings.model_copy(update={"resize": list(_fixed((height, width), taken))})


def _fixed(size: Size, taken: ImageInput) -> Size:
    return taken.height or size[0], taken.width or size[1]


def _in_proportion(resize: int | Size, crop: Size, new_crop: Size) -> int | Size:
    """Scale `resize` for another crop, so that the same share is cut off. It is never smaller than the crop."""
    if isinstance(resize, int):
        return max(round(resize * max(new_crop) / max(crop)), *new_crop)
    sides = zip(resize, crop, new_crop, strict=True)
    height, width = (max(round(side * new / old), new) for side, old, new in sides)
    return height, width


def _typical_size(files: FileColumn) -> Size:
    """The median height and the median width of a column's images, from a sample if they differ."""
    height, width = files.facts["shape"][:2]
    if height and width:
        return height, width
    rows = np.flatnonzero(~files.missing())
    sample = rows[:: max(1, len(rows) // _IMAGES_MEASURED)]
    heights, widths = zip(*(upright_size(files[row]) for row in sample.tolist()), strict=True)
    return median_low(heights), median_low(widths)


def _total_stride(program: Program) -> int:
    """Return how many times smaller than the input the model's smallest feature map is.

    A map that is enlarged again has no known stride, until it is joined with one that has.
    """
    strides = dict.fromkeys(program.graph.inputs, 1)
    for node in program.graph.nodes:
        known = [strides[name] for name in node.inputs if name in strides]
        if not known or node.op_type in (*_RESAMPLING, "Shape"):
            continue
        step = max(node.attributes.get("strides") or [1]) if node.op_type in _STRIDED else 1
        strides |= dict.fromkeys(filter(None, node.outputs), max(known) * max(step, 1))
    return min(max(strides.values(), default=1), _GREATEST_STRIDE)
