"""Finds the masks among an archive's images, and decodes them."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ImageOps

from onnxfit.data.images.annotations.pairing import lies_among_images, paired, plain_stem
from onnxfit.data.images.files import open_within_limit, refusing_bad_image
from onnxfit.data.lazy import Array
from onnxfit.data.masks import GREY
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.names import mostly
from onnxfit.data.media.paths import are_in_other_parts, folders_of, stem_of, wrapper_of
from onnxfit.errors import InvalidDataset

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
_PHOTO_FOLDER = re.compile(r"(.*[-_ ])?(photos?|pictures?|pics|inputs?|raw|originals?|frames?|scans?)", re.IGNORECASE)
_FILES_TRIED = 5
_FEW_VALUES = 32
_MOST_EDGES, _LEAST_AT_THE_ENDS = 0.4, 0.8  # shares of the pixels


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


@dataclass(frozen=True)
class _Look:
    """What the typical one of a few images is like."""

    values: float  # how many distinct ones it has
    edges: float  # the share of its pixels that differ from the next
    at_the_ends: float  # the share that is nearly black or nearly white, as in a mask that was saved as JPEG

    @classmethod
    def of(cls, archive: Archive, paths: Sequence[str]) -> "_Look":
        figures = []
        for path in paths[:: -(-len(paths) // _FILES_TRIED)]:
            values = open_mask(archive, path).values.reshape(-1)
            levels = values & 255
            at_the_ends = ((levels < 32) | (levels > 223)).mean()
            figures.append((len(np.unique(values)), np.count_nonzero(np.diff(values)) / len(values), at_the_ends))
        return cls(*np.median(figures, axis=0))

    @property
    def is_like_masks(self) -> bool:
        return self.values <= _FEW_VALUES or self.edges < _MOST_EDGES or self.at_the_ends > _LEAST_AT_THE_ENDS

    def is_plainer_than(self, other: "_Look") -> bool:
        return 2 * self.values < other.values or 2 * self.edges < other.edges


def open_mask(archive: Archive, path: str) -> Mask:
    """Decode a mask, turned as its own EXIF data says."""
    content = archive.read(path)
    with refusing_bad_image(path):
        image = open_within_limit(content)
        is_lossy = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and b"VP8L" not in content[:64])
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "P":
            channels = np.zeros(768, np.int32)
            palette = image.getpalette() or []
            channels[: len(palette)] = palette
            return Mask(np.asarray(image), palette=_packed(channels.reshape(256, 3)))
        if image.mode == "1":
            image = image.convert("L")
        pixels = np.asarray(image if len(image.getbands()) == 1 else image.convert("RGBA"))
    if pixels.ndim == 2:
        if pixels.dtype.kind != "u" and not ((pixels >= 0) & (pixels < 2**16) & (pixels == pixels.round())).all():
            raise InvalidDataset(f"The mask {path!r} has values other than whole numbers from 0 to 65,535.", "bad_mask")
        return Mask(pixels.astype(np.int32), is_lossy=is_lossy)
    colours, alpha = _packed(pixels), pixels[..., 3]
    if alpha.min() < alpha.max() and not colours.any():  # black paint on a clear ground
        return Mask(alpha.astype(np.int32), is_lossy=is_lossy)
    return Mask(np.where(alpha > alpha.max() // 2, colours, 0), is_colour=True, is_lossy=is_lossy)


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
    inner = [path.removeprefix(wrapper) for path in photos]
    look = _Look.of(archive, sorted(masks))
    if not look.is_like_masks:
        if mostly(map(lies_among_images, inner)) and 2 * len(_pairs(photos, masks)) > len(photos):
            raise InvalidDataset(
                f"{min(masks)!r} and the files beside it are named as masks, but look like photos. A mask has one "
                "value or colour for each class.",
                "bad_mask",
            )
        return None

    # Drawings look like masks too, but then so do the images of the other classes.
    depths = {len(folders_of(path, wrapper)) for path in images}
    may_be_classes = len(depths) == 1 and depths != {0} and not mostly(map(_lies_among_photos, inner))
    if may_be_classes and not look.is_plainer_than(_Look.of(archive, photos)):
        return None
    try:
        pairs = _pairs(photos, masks)
    except InvalidDataset:
        if may_be_classes:  # whose images are numbered alike
            return None
        raise
    if 2 * len(pairs) >= min(len(photos), len(masks)):
        return MaskFiles(pairs, masks)
    if mostly(map(_lies_among_photos, inner)):
        stray = min(masks.difference(pairs.values()))
        detail = f"Most of the masks, such as {stray!r}, are named like no image. Give a mask the stem of its image."
        raise InvalidDataset(detail, "unknown_image")
    return None


def _lies_among_photos(path: str) -> bool:
    return lies_among_images(path) or any(map(_PHOTO_FOLDER.fullmatch, folders_of(path)[-2:]))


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
    _refuse_rivals(pairs, masks)
    return pairs


def _refuse_rivals(pairs: dict[str, str], masks: set[str]) -> None:
    """Refuse images that have a second mask in another folder, since nothing tells which of them is the target."""
    taken = set(pairs.values())
    folders = {posixpath.dirname(file) for file in taken}
    rivals = {_bare_stem(file): file for file in sorted(masks - taken) if posixpath.dirname(file) not in folders}
    contested = [(image, rivals[stem]) for image in pairs if (stem := _without_image_mark(image)) in rivals]
    contested = [(image, rival) for image, rival in contested if not are_in_other_parts(image, rival)]
    if 2 * len(contested) > len(pairs):
        image, rival = contested[0]
        detail = f"Each of {pairs[image]!r} and {rival!r} could be the mask of {image!r}. Keep one of their folders."
        raise InvalidDataset(detail, "unknown_image")


def _bare_stem(mask: str) -> str:
    return _IMAGE_MARK.sub("", _without_mask_mark(mask))


def _without_image_mark(path: str) -> str:
    return _IMAGE_MARK.sub("", stem_of(path))


def _without_mask_mark(path: str) -> str:
    return _MASK_MARK.sub("", plain_stem(path))
