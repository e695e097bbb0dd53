"""Opens one image file."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from onnxfit.data.media.medium import Medium
from onnxfit.errors import InvalidDataset, first_line

MOST_PIXELS = 80_000_000
# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# It includes formats that cannot be read, so that such files are refused and not silently left out.
_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m|hei[cf]|avif|jp2|jxl)\Z", re.IGNORECASE)
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP", re.DOTALL)
_GREY_MODES = ("1", "L", "LA", "F")
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
_ORIENTATION_IN_PNG = (b"eXIf", b"exif", b"adobe.xmp")  # the chunks and the text keys that can hold one
_LAYOUTS = (
    "Give each class a folder, such as `cat/1.jpg`, or add a table with a column of file names and the targets. For "
    "boxes or masks, put their files in the same archive."
)
IMAGES = Medium("image", "image", _SUFFIX, _SIGNATURE, _LAYOUTS)


def open_within_limit(content: bytes) -> Image.Image:
    """Open an image without decoding it, unless it has too many pixels."""
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    return image


def open_upright(content: bytes) -> Image.Image:
    """Decode an image's first frame, rotated as its EXIF data says. 16-bit grey comes as floats from 0 to 255."""
    image = open_within_limit(content)
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if image.mode in ("I", "F") and not is_16_bit:
        raise ValueError("its pixels are signed or have 32 bits, so their range is unknown")
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if is_16_bit:  # Pillow's own conversion would cut off all above 255
        return Image.fromarray(np.asarray(image, np.float32) / 257)
    if image.mode in ("CMYK", "YCbCr", "LAB"):
        return image.convert("RGB")
    return image


def upright_size(content: bytes) -> tuple[int, int]:
    """Return the height and the width that `open_upright` gives. Most JPEG and PNG files need no decoding for it."""
    image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.format in ("JPEG", "MPO"):
        if image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            return image.width, image.height
    elif image.format != "PNG" or any(marker in content for marker in _ORIENTATION_IN_PNG):
        image = open_upright(content)
    return image.height, image.width


def checked_shape(name: str, content: bytes) -> tuple[int, int, int]:
    """Return an image's height, width and channels. It decodes the whole file, so that none fails during training."""
    with refusing_bad_image(name):
        image = open_upright(content)
    return image.height, image.width, (1 if image.mode in _GREY_MODES else 3) + image.has_transparency_data


@contextmanager
def refusing_bad_image(name: str) -> Iterator[None]:
    """Turn whatever goes wrong in decoding an image into a refusal that names it."""
    try:
        yield
    except Image.DecompressionBombError:
        detail = f"The image {name!r} has more than {MOST_PIXELS:,} pixels. Scale it down, or leave it out."
    except UnidentifiedImageError:
        detail = f"The image {name!r} is broken, or in none of the formats {', '.join(_FORMATS)}."
    except Exception as error:  # Pillow's decoders raise all sorts
        detail = f"The image {name!r} cannot be read: {first_line(error)}."
    else:
        return
    raise InvalidDataset(detail, "bad_image")
