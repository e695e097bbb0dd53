"""Counts the colours in a dataset's masks, and how many of their pixels lie in flat areas."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from onnxfit.data.images.annotations.mask_files import Mask
from onnxfit.data.lazy import Array
from onnxfit.data.masks import MOST_CLASSES
from onnxfit.errors import InvalidDataset

FEW_VALUES = 4  # in one mask, which are then surely no smoothed edges
_MOST_COLOURS = 2**18
_FLAT_NOISE = 3  # the difference in a channel within a flat area of a JPEG


@dataclass
class Census:
    """How many pixels have each colour in some masks. Colours are as `Mask.colours` gives them."""

    pixels: Counter[int] = field(default_factory=Counter)
    flat: Counter[int] = field(default_factory=Counter)  # those among neighbours of their own colour
    first_seen: dict[int, str] = field(default_factory=dict)
    palette: set[tuple[int, int]] | None = field(default_factory=set)  # places with their colours, if all have one
    lossy: str | None = None  # a file in a lossy format

    @classmethod
    def of(cls, mask: Mask, path: str) -> "Census":
        colours = mask.colours
        pixels = _counted(colours)
        flat = pixels
        if mask.is_lossy or len(pixels) > FEW_VALUES:
            flat = _counted(_flat_pixels(colours, mask.is_lossy))
        palette = None
        if mask.palette is not None:
            palette = {(place, int(mask.palette[place])) for place in _counted(mask.values)}
        return cls(pixels, flat, dict.fromkeys(pixels, path), palette, path if mask.is_lossy else None)

    def add(self, other: "Census") -> None:
        self.pixels.update(other.pixels)
        self.flat.update(other.flat)
        for colour, path in other.first_seen.items():
            self.first_seen.setdefault(colour, path)
        self.palette = None if self.palette is None or other.palette is None else self.palette | other.palette
        self.lossy = self.lossy or other.lossy
        if len(self.pixels) > _MOST_COLOURS:
            raise too_many_values(other)


def too_many_values(census: Census) -> InvalidDataset:
    path, _ = Counter(census.first_seen.values()).most_common(1)[0]
    return InvalidDataset(
        f"The masks, such as {path!r}, have more than {MOST_CLASSES} values or colours. Give each class one, and save "
        "the masks as PNG, with no smoothing.",
        "bad_mask",
    )


def channels_of(colours: Array) -> Array:
    return np.stack([colours >> 16 & 255, colours >> 8 & 255, colours & 255], axis=-1)


def colour_distance(colours: Array, other: Array) -> Array:
    """The largest difference in any channel."""
    return np.abs(channels_of(colours) - channels_of(other)).max(axis=-1)


def _flat_pixels(colours: Array, is_lossy: bool) -> Array:
    """The pixels whose four neighbours have their colour."""
    centre = colours[1:-1, 1:-1]
    is_flat = np.ones(centre.shape, bool)
    for neighbours in (colours[:-2, 1:-1], colours[2:, 1:-1], colours[1:-1, :-2], colours[1:-1, 2:]):
        differs = neighbours != centre
        if is_lossy:
            differs[differs] = colour_distance(neighbours[differs], centre[differs]) > _FLAT_NOISE
        is_flat &= ~differs
    return centre[is_flat]


def run_starts(values: Array) -> Array:
    """Where each run of equal values begins. A mask has few runs, so they are far quicker to sort than its pixels."""
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))[: len(values)]


def _counted(values: Array) -> Counter[int]:
    values = values.reshape(-1)
    starts = run_starts(values)
    distinct, runs = np.unique(values[starts], return_inverse=True)
    counts = np.bincount(runs, np.diff(starts, append=len(values))).astype(np.int64)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
