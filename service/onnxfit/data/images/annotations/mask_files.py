"""Finds the masks among an archive's images, and decodes them."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from onnxfit.data.images.annotations.pairing import lies_among_images, paired, plain_stem
from onnxfit.data.images.archive import Archive
from onnxfit.data.images.files import FORMATS, MOST_PIXELS, checked_shape
from onnxfit.data.images.paths import folders_of, stem_of, wrapper_of
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidDataset

GREY = 0x010101  # a grey level times this is its colour

_WORD = r"masks?|labels?|annotations?|segmentations?|segs?|gts?|ground[-_ ]?truths?|trimaps?"
_FOLDER = re.compile(
    rf"(.*[-_ ])?({_WORD})([-_ ].*)?|segmentationclass.*|(train|val|test)?annot|anns?(_dir)?|gtfine|1st_manual",
    re.IGNORECASE,
)
_MARK = rf"{_WORD}|gtfine_labelids|manual1"
_MARKED_STEM = re.compile(rf"[-_. ]({_MARK})\Z|\A({_MARK})[-_. ]", re.IGNORECASE)
# These mark a mask only in a folder of masks, as `_L` may as well mean left.
_MASK_MARK = re.compile(rf"[-_. ]({_MARK}|[lmp])\Z|\A({_MARK})[-_. ]?", re.IGNORECASE)
_IMAGE_MARK = re.compile(
    r"[-_. ](image|img|sat|rgb|raw|leftimg8bit|training|test)\Z|\A(image|img)[-_. ]?", re.IGNORECASE
)
_FILES_TRIED = 5
_FEW_VALUES = 32
_MOSTLY = 0.6


@dataclass(frozen=True)
class Mask:
    """A mask as it was uploaded."""

    values: Array  # for each pixel its grey level, its place in the `palette`, or its colour as 0xRRGGBB
    is_colour: bool = False
    palette: Array | None = None  # the colour at each place
    is_lossy: bool = False

    @property
    def colours(self) -> Array:
        """Each pixel's colour. A grey level of over 255 has none, and stands for itself, below zero."""
        if self.palette is not None:
            return self.palette[self.values]
        if self.is_colour:
            return self.values
        return np.where(self.values > 255, -self.values, self.values * GREY)


@dataclass(frozen=True)
class MaskFiles:
    """The masks of an archive."""

    by_image: dict[str, str]
    all: set[str]  # those that belong to no image included


def open_mask(archive: Archive, path: str) -> Mask:
    """Decode a mask, turned as its own EXIF data says."""
    content = archive.read(path)
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        is_lossy = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and b"VP8L" not in content[:64])
        if image.mode in ("I", "F"):  # scientific tools save class numbers so, although no photo may have such pixels
            return _wide_mask(image, path)
    except InvalidDataset:
        raise
    except Exception:  # Pillow's decoders raise all sorts
        checked_shape(path, content)
        raise
    checked_shape(path, content)
    image = ImageOps.exif_transpose(image)
    if image.mode == "P":
        channels = np.zeros(768, np.int32)
        palette = image.getpalette() or []
        channels[: len(palette)] = palette
        return Mask(np.asarray(image), palette=_packed(channels.reshape(256, 3)))
    if image.mode == "1":
        image = image.convert("L")
    if image.mode == "L" or image.mode.startswith("I;16"):
        return Mask(np.asarray(image).astype(np.int32), is_lossy=is_lossy)
    pixels = np.asarray(image.convert("RGBA"))
    colours, alpha = _packed(pixels), pixels[..., 3]
    if alpha.min() < 255 and not colours[alpha > 0].any():  # black paint on nothing
        return Mask(alpha.astype(np.int32), is_lossy=is_lossy)
    return Mask(np.where(alpha > 0, colours, 0), is_colour=True, is_lossy=is_lossy)


def _wide_mask(image: Image.Image, path: str) -> Mask:
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    values = np.asarray(ImageOps.exif_transpose(image))
    if not ((values >= 0) & (values < 2**16) & (values == values.round())).all():
        raise InvalidDataset(f"The mask {path!r} has values other than whole numbers from 0 to 65,535.", "bad_mask")
    return Mask(values.astype(np.int32))


def _packed(channels: Array) -> Array:
    red, green, blue = (channels[..., at].astype(np.int32) for at in range(3))
    return red << 16 | green << 8 | blue


def possible_masks(images: Sequence[str]) -> set[str]:
    """The images whose folder or name calls them masks."""
    wrapper = wrapper_of(images)
    in_folders = {path for path in images if _lies_among_masks(path.removeprefix(wrapper))}
    if in_folders and len(in_folders) < len(images):
        return in_folders
    return {path for path in images if _MARKED_STEM.search(plain_stem(path))}


def _lies_among_masks(path: str) -> bool:
    """Whether a folder calls a file a mask. The innermost to say either counts, as in `mask_data/images/1.jpg`."""
    for folder in reversed(folders_of(path)):
        if _FOLDER.fullmatch(folder):
            return True
        if lies_among_images(f"{folder}/"):
            return False
    return False


def find_masks(archive: Archive, images: Sequence[str]) -> MaskFiles | None:
    """Find the archive's masks and their images. Returns None if it has none.

    Names alone do not tell, since `masks` and `labels` may be classes of photos. So a few of the files are looked at.
    """
    masks = possible_masks(images)
    photos = [path for path in images if path not in masks]
    if not masks or not photos:
        return None
    wrapper = wrapper_of(images)
    is_plain = 2 * sum(lies_among_images(path.removeprefix(wrapper)) for path in photos) > len(photos)
    if not _look_like_masks(archive, sorted(masks)):
        if is_plain and 2 * len(_pairs(photos, masks)) > len(photos):
            raise InvalidDataset(
                f"{min(masks)!r} and the files beside it are named as masks, but look like photos. A mask has one "
                "value or colour for each class.",
                "bad_mask",
            )
        return None
    # Drawings look like masks too. They are classes if more folders lie beside them than one of images.
    depths = {len(folders_of(path, wrapper)) for path in images}
    may_be_classes = not is_plain and len(depths) == 1 and depths != {0}
    if may_be_classes and _look_like_masks(archive, photos) and _has_other_classes(photos, masks):
        return None
    pairs = _pairs(photos, masks)
    if 2 * len(pairs) >= min(len(photos), len(masks)):
        return MaskFiles(pairs, masks)
    if is_plain:
        stray = min(masks.difference(pairs.values()))
        detail = f"Most of the masks, such as {stray!r}, are named like no image. Give a mask the stem of its image."
        raise InvalidDataset(detail, "unknown_image")
    return None


def _has_other_classes(photos: Sequence[str], masks: set[str]) -> bool:
    innermost = [{folders_of(path)[-1] for path in paths} for paths in (photos, masks)]
    return len(innermost[0] - innermost[1]) > len(innermost[1])


def _pairs(photos: Sequence[str], masks: set[str]) -> dict[str, str]:
    """Pair by the stems as they are, and then by the stems without words such as `_mask` and `image_`."""
    files = sorted(masks)
    pairs = paired(photos, files)
    for image_stem in (stem_of, _without_image_mark):
        taken = set(pairs.values())
        pairs |= paired(
            [photo for photo in photos if photo not in pairs],
            [file for file in files if file not in taken],
            image_stem,
            _without_mask_mark,
        )
    return pairs


def _without_image_mark(path: str) -> str:
    return _IMAGE_MARK.sub("", stem_of(path))


def _without_mask_mark(path: str) -> str:
    return _MASK_MARK.sub("", plain_stem(path))


def _look_like_masks(archive: Archive, paths: Sequence[str]) -> bool:
    """Whether most of a few of these images have few values, or are mostly flat."""
    tried = paths[:: -(-len(paths) // _FILES_TRIED)]
    votes = 0
    for path in tried:
        values = open_mask(archive, path).values
        is_flat = 1 - np.count_nonzero(np.diff(values.reshape(-1))) / values.size > _MOSTLY
        votes += is_flat or len(np.unique(values)) <= _FEW_VALUES or _has_two_tones(values)
    return 2 * votes > len(tried)


def _has_two_tones(values: Array) -> bool:
    """Whether most pixels are nearly black or nearly white, and some of each, as in a mask that was saved as JPEG."""
    levels = values & 255
    dark, light = (levels < 32).mean(), (levels > 223).mean()
    return bool(dark and light and dark + light > 0.8)
