"""Decides which class each value in a dataset's masks stands for, from a census of all of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxfit.data.images.annotations.class_files import ClassFile
from onnxfit.data.images.annotations.mask_files import GREY, Mask
from onnxfit.data.images.annotations.objects import Name
from onnxfit.data.images.remarks import Remarks
from onnxfit.data.lazy import Array
from onnxfit.data.masks import IGNORED, MOST_CLASSES
from onnxfit.errors import InvalidDataset

_MOST_COLOURS = 2**18
_WHITE_16 = 65535
_VOC_VOID = 0xE0E0C0
_FEW = 4  # values in one mask, which are then surely no smoothed edges
_MANY = 32  # colours in a dataset, of which some may then be smoothed edges
_NEAR, _JPEG_NOISE = 48, 6  # differences within a channel
_LEVELS_APART, _LOWEST_LEVEL = 8, 32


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
        if mask.is_lossy or len(pixels) > _FEW:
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
            raise _too_many(other)


@dataclass(frozen=True)
class MaskClasses:
    """The classes of a dataset's masks, and which of them each value stands for."""

    names: list[Name]
    numbers: dict[int, int]  # for each colour, or each place in the palette. Any other is ignored.
    by_place: bool = False
    values: list[Name] | None = None  # as `data/masks.py` describes them

    def numbered(self, mask: Mask) -> Array:
        """Give each pixel of a mask its class number."""
        keys = (mask.values if self.by_place else mask.colours).reshape(-1)
        starts = _run_starts(keys)
        distinct, runs = np.unique(keys[starts], return_inverse=True)
        numbers = np.array([self.numbers.get(key, IGNORED) for key in distinct.tolist()], np.uint8)
        return np.repeat(numbers[runs], np.diff(starts, append=len(keys))).reshape(mask.values.shape)


def classes_of(census: Census, files: Sequence[ClassFile], remarks: Remarks) -> MaskClasses:
    """Decide what the values in the masks mean. `files` are the archive's lists of classes."""
    colours = sorted(census.pixels)
    levels = _grey_levels(colours)
    listing = next((file for file in files if len(file.names) <= MOST_CLASSES), None)
    places = _places(census) if levels is None else None
    coloured = next((file for file in files if file.colours and len(file.names) <= MOST_CLASSES), None)
    if coloured and not census.lossy and (set(colours) <= coloured.colours.keys() or levels is None):
        return _by_listed_colours(census, coloured, remarks)
    if two := _two_tones(census):
        return _background_and_foreground(colours, two, listing)
    if census.lossy and len(colours) > 2:
        raise InvalidDataset(
            f"The mask {census.lossy!r} is in a lossy format, which blurs its classes into each other. Only masks of "
            "black and one bright colour can be read from such files. Save the masks as PNG.",
            "bad_mask",
        )
    if places:
        return _by_number({place: place for place in places}, census, listing, remarks, by_place=True)
    if levels is not None:
        return _by_number(levels, census, listing, remarks)
    if len(colours) > _MANY:
        edges = [colour for colour in colours if not census.flat[colour]]
        sentence = "Colours that fill no area were taken for smoothed edges, and are ignored, in masks such as these {}"
        remarks.add("mask_values_ignored", sentence, *(census.first_seen[colour] for colour in edges))
        colours = sorted(set(colours).difference(edges))
    if len(colours) > 2 and _VOC_VOID in colours:
        colours.remove(_VOC_VOID)
    return _in_order({colour: _colour_name(colour) for colour in colours}, census)


def _grey_levels(colours: list[int]) -> dict[int, int] | None:
    """Give each colour its grey level, if all are grey."""
    if any(colour > 0 and colour % GREY for colour in colours):
        return None
    return {colour: -colour if colour < 0 else colour // GREY for colour in colours}


def _places(census: Census) -> list[int] | None:
    """The places in use, if all masks share a palette. A program that shrinks files gives each a palette of its own."""
    if not census.palette:
        return None
    places = sorted({place for place, _ in census.palette})
    # Several places may have one colour, as in a palette that was never filled in.
    return places if len(places) == len(census.palette) else None


def _by_listed_colours(census: Census, file: ClassFile, remarks: Remarks) -> MaskClasses:
    unlisted = [colour for colour in census.pixels if colour not in file.colours and colour != _VOC_VOID]
    if 2 * sum(census.pixels[colour] for colour in unlisted) > census.pixels.total():
        colour = max(unlisted, key=census.pixels.__getitem__)
        detail = f"{file.path!r} lacks most of the masks' colours, such as {_colour_name(colour)} in"
        raise InvalidDataset(f"{detail} {census.first_seen[colour]!r}.", "bad_mask")
    sentence = f"Colours that {file.path!r} does not list are ignored, in masks such as these {{}}"
    remarks.add("mask_values_ignored", sentence, *(census.first_seen[colour] for colour in unlisted))
    names = list(dict.fromkeys(file.names.values()))
    return MaskClasses([*names], {colour: names.index(file.names[at]) for colour, at in file.colours.items()})


def _two_tones(census: Census) -> tuple[int, int] | None:
    """Find the dark and the light colour of masks whose other values are only smoothed edges, or a JPEG's noise."""
    if min(census.pixels) < 0 or len(census.pixels) <= (2 if census.lossy else _FEW):
        return None
    colours, pixels = np.array(census.pixels.most_common()).T
    is_far = _distance(colours, colours[0]) > 2 * _NEAR
    if not is_far.any():
        return None
    first, second = int(colours[0]), int(colours[is_far][0])
    is_between = np.minimum(_distance(colours, first), _distance(colours, second)) > _NEAR
    between = pixels[is_between].sum()
    flat = sum(census.flat[colour] for colour in colours[is_between].tolist())
    # Among class numbers, 255 is far from all others, and nothing lies between.
    is_smoothed = census.lossy or is_between.sum() >= 2
    if not is_smoothed or between > 0.3 * pixels.sum() or flat > 0.1 * between:
        return None
    dark, light = sorted((first, second), key=lambda colour: int(_channels(np.array(colour)).sum()))
    return dark, light


def _background_and_foreground(colours: list[int], tones: tuple[int, int], listing: ClassFile | None) -> MaskClasses:
    from_dark, from_light = (np.square(_channels(np.array(colours)) - _channels(np.array(t))).sum(-1) for t in tones)
    numbers = dict(zip(colours, (from_light < from_dark).astype(int).tolist(), strict=True))
    return _two_classes(numbers, 255, listing)


def _two_classes(numbers: dict[int, int], light: int, listing: ClassFile | None, by_place: bool = False) -> MaskClasses:
    listed = [listing.names[number] for number in sorted(listing.names)] if listing else []
    if len(set(listed)) == len(listed) == 2:
        return MaskClasses([*listed], numbers, by_place)
    if len(listed) == 1 and listed != ["background"]:
        return MaskClasses(["background", *listed], numbers, by_place)
    return MaskClasses([0, 1], numbers, by_place, [0, light])


def _by_number(
    values: dict[int, int], census: Census, listing: ClassFile | None, remarks: Remarks, by_place: bool = False
) -> MaskClasses:
    """Classes for grey levels or places in a palette. `values` has that number for each key of `MaskClasses`."""
    used = set(values.values())
    white = _WHITE_16 if _WHITE_16 in used else 255
    numbers = sorted(used - {white})
    is_black_and_white = used <= {0, white}
    if listing and len(listing.names) > 2 and _lists(listing, used, white):
        count = max(listing.names.keys() - {IGNORED}) + 1
        names: list[Name] = [listing.names.get(number, str(number)) for number in range(count)]
        if 0 not in listing.names:
            names[0] = "background"
        if count <= MOST_CLASSES and len(set(names)) == count:
            return MaskClasses(names, {key: value for key, value in values.items() if value != white}, by_place)
    if is_black_and_white or used <= {0, 1}:
        light = 1 if 1 in used else white
        return _two_classes({key: int(value > 0) for key, value in values.items()}, light, listing, by_place)
    gaps = np.diff(sorted(used))
    are_levels = not by_place and len(used) > 2 and gaps.min() >= _LEVELS_APART and numbers[-1] >= _LOWEST_LEVEL
    if len(used) == 2 or are_levels or numbers[-1] >= MOST_CLASSES:
        ordered = _in_order(dict(sorted(values.items(), key=lambda item: item[1])), census, by_place)
        if listing and len(set(listing.names.values())) == len(listing.names) == len(used):
            return MaskClasses([listing.names[at] for at in sorted(listing.names)], ordered.numbers, by_place)
        return ordered
    count = max(numbers[-1] + 1, 2)
    if listing and len(listing.names) == 2 == count:
        names = [listing.names[number] for number in sorted(listing.names)]
    else:
        names = [*range(count)]
        if listing:
            sentence = "The masks' class numbers are not those that a file lists, so the names of {} were not used"
            remarks.add("class_names_unused", sentence, listing.path)
    return MaskClasses(names, {key: value for key, value in values.items() if value != white}, by_place)


def _lists(listing: ClassFile, used: set[int], white: int) -> bool:
    """Whether a file names all the class numbers in use. It may leave the background out, if it counts from 1."""
    return used - {0, white} <= listing.names.keys()


def _in_order(names: dict[int, Name] | dict[int, int], census: Census, by_place: bool = False) -> MaskClasses:
    """Make a class of each of these keys. Its name says what it was, so another dataset's classes can be matched."""
    if not 0 < len(names) <= MOST_CLASSES:
        raise _too_many(census)
    classes: list[Name] = list(names.values())
    return MaskClasses(classes, {key: number for number, key in enumerate(names)}, by_place, classes)


def _too_many(census: Census) -> InvalidDataset:
    path, _ = Counter(census.first_seen.values()).most_common(1)[0]
    return InvalidDataset(
        f"The masks, such as {path!r}, have more than {MOST_CLASSES} values or colours. Give each class one, and save "
        "the masks as PNG, with no smoothing.",
        "bad_mask",
    )


def _colour_name(colour: int) -> str:
    return f"#{colour:06x}" if colour >= 0 else str(-colour)


def _channels(colours: Array) -> Array:
    return np.stack([colours >> 16 & 255, colours >> 8 & 255, colours & 255], axis=-1)


def _distance(colours: Array, other: Array | int) -> Array:
    """The largest difference in any channel."""
    return np.abs(_channels(colours) - _channels(np.asarray(other))).max(axis=-1)


def _flat_pixels(colours: Array, is_lossy: bool) -> Array:
    """The pixels whose four neighbours have their colour."""
    centre = colours[1:-1, 1:-1]
    is_flat = np.ones(centre.shape, bool)
    for neighbours in (colours[:-2, 1:-1], colours[2:, 1:-1], colours[1:-1, :-2], colours[1:-1, 2:]):
        differs = neighbours != centre
        if is_lossy:
            differs[differs] = _distance(neighbours[differs], centre[differs]) > _JPEG_NOISE
        is_flat &= ~differs
    return centre[is_flat]


def _run_starts(values: Array) -> Array:
    """Where each run of equal values begins. A mask has few runs, so they are far quicker to sort than its pixels."""
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))[: len(values)]


def _counted(values: Array) -> Counter[int]:
    values = values.reshape(-1)
    starts = _run_starts(values)
    distinct, runs = np.unique(values[starts], return_inverse=True)
    counts = np.bincount(runs, np.diff(starts, append=len(values))).astype(np.int64)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
