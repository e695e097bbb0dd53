"""Settles how images of lines of text are prepared: at the model's height, whole, and in their own proportions."""

import math

import numpy as np

from onnxfit.data.images.lines import sizes_of
from onnxfit.data.images.transform import in_grey
from onnxfit.data.lazy import Array, FileColumn
from onnxfit.errors import InvalidSpec
from onnxfit.planning.inputs.kinds.image_settings import ImageInput, image_input, inherit
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Image

_WIDEST, _MULTIPLE = 8192, 8
_IMAGES_FOR_THE_COLOUR = 32


def settings_for_lines(column: str, given: Image, known: Image | None, info: TensorInfo, files: FileColumn) -> Image:
    """Fill in what the spec leaves open, from what is `known` of the model, its input's shape and the images."""
    _refuse_changes_to_the_text(column, given)
    sizes = sizes_of(files)
    settings = inherit(given.model_copy(update={"preset": None}), known, is_annotated=True)
    if given.preset:  # it gives only the normalisation
        normalisation = {"preset", "scale", "mean", "std"}
        settings = settings.model_copy(update={name: getattr(given, name) for name in normalisation})
    taken = image_input(info, settings.layout)
    if settings.layout is None and _takes_the_width_first(taken, sizes):
        taken = image_input(info, "nwhc")
    settings = settings.model_copy(update={"layout": taken.layout})

    was_stretched = known is not None and known.fit is None and known.resize is not None
    have_one_size = taken.height and taken.width and len(np.unique(sizes, axis=0)) == 1
    fit = settings.fit or ("stretch" if was_stretched or have_one_size else "line")
    if fit != "line" or taken.values:
        size = settings.resize if isinstance(settings.resize, list) else settings.crop
        return settings.model_copy(update={"fit": "stretch" if taken.values else fit, "resize": size, "crop": size})

    asked = given.resize or given.crop
    earlier = settings.resize[0] if isinstance(settings.resize, list) else settings.resize
    height = taken.height or earlier or int(np.median(sizes[:, 0]))
    # The width of an earlier job was that of its own widest line.
    widest = max(float((height * sizes[:, 1] / sizes[:, 0]).max()), settings.min_width or 1)
    size = [height, taken.width or min(math.ceil(widest / _MULTIPLE) * _MULTIPLE, _WIDEST)]
    if isinstance(asked, list):
        size = asked
    elif asked:
        size[0] = asked
    colour = _background(files) if settings.pad_colour is None else settings.pad_colour
    return settings.model_copy(update={"fit": "line", "resize": size, "crop": size, "pad_colour": colour})


def _takes_the_width_first(taken: ImageInput, sizes: Array) -> bool:
    """Whether an input is tall while the lines are wide. Keras's recognisers turn them, so that time comes first."""
    if taken.layout != "nhwc" or not taken.width:
        return False
    return (taken.height or math.inf) > taken.width and bool(np.median(sizes[:, 1] / sizes[:, 0]) > 1)


def _refuse_changes_to_the_text(column: str, given: Image) -> None:
    cuts = {
        "flip": given.flip,
        "random_crop": given.random_crop,
        "random_shift": given.random_shift,
        "random_scale": given.random_scale and given.random_scale[1] > 1,
        "crop": given.crop and given.resize and given.crop != given.resize,
    }
    if field := next((name for name, is_set in cuts.items() if is_set), None):
        raise InvalidSpec(
            f"`{field}` would mirror or cut off some of the text in the images of {column!r}, while their transcripts "
            "stay as they are. Leave it out. `brightness`, `contrast`, `saturation`, `hue` and a `random_scale` of up "
            "to 1 keep the text whole.",
            "target_has_positions",
        )


def _background(files: FileColumn) -> float:
    """The usual grey of the images' right edges, so that padding looks like more of the page."""
    rows = np.flatnonzero(~files.missing())
    sample = rows[:: max(1, len(rows) // _IMAGES_FOR_THE_COLOUR)].tolist()
    return float(np.median([np.median(in_grey(files[row])[:, -1]) for row in sample]).round())
