"""Decides which class each value in a dataset's masks stands for, from a census of all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.data.class_names import BACKGROUND, is_background
from onnxfit.data.images.annotations.class_files import ClassFile
from onnxfit.data.images.annotations.mask_census import (
    FEW_VALUES,
    Census,
    channels_of,
    colour_distance,
    run_starts,
    too_many_values,
)
from onnxfit.data.images.annotations.mask_files import Mask
from onnxfit.data.images.annotations.objects import Name
from onnxfit.data.lazy import Array
from onnxfit.data.masks import GREY, IGNORED, MOST_CLASSES, colour_name
from onnxfit.data.media.remarks import Remarks
from onnxfit.errors import InvalidDataset

_WHITE_16 = 65535
_VOC_VOID = 0xE0E0C0
_WEB_STEP = 51
_MANY = 32  # colours in a dataset, of which some may then be smoothed edges
_NEAR, _NOISE = 48, 24  # differences in a channel: of a colour that is near another, and of a JPEG's noise
_LEVELS_APART, _LOWEST_LEVEL = 8, 32  # grey levels that are meant to be seen, and are no class numbers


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
        starts = run_starts(keys)
        distinct, runs = np.unique(keys[starts], return_inverse=True)
        numbers = np.array([self.numbers.get(key, IGNORED) for key in distinct.tolist()], np.uint8)
        return np.repeat(numbers[runs], np.diff(starts, append=len(keys))).reshape(mask.values.shape)


def classes_of(census: Census, files: Sequence[ClassFile], remarks: Remarks) -> MaskClasses:
    """Decide what the values in the masks mean. `files` are the archive's lists of classes."""
    colours = sorted(census.pixels)
    levels = _grey_levels(colours)
    files = [file for file in files if len(file.names) <= MOST_CLASSES + 1]
    listing = next(iter(files), None)
    coloured = next((file for file in files if file.colours), None)
    if coloured and not census.lossy and (levels is None or set(colours) <= coloured.colours.keys()):
        return _by_listed_colours(census, coloured, remarks)
    if tones := _two_tones(census):
        return _two_classes(_nearer_tones(colours, tones), listing)
    if census.lossy and len(colours) > 2:
        raise InvalidDataset(
            f"The mask {census.lossy!r} is in a lossy format, which blurs its classes into each other. Only masks of "
            "two contrasting colours can be read from such files. Save the masks as PNG.",
            "bad_mask",
        )
    places = _places(census)
    if places and (levels is None or len(places) > len(colours)):
        return replace(_by_value({place: place for place in places}, census, listing, remarks), by_place=True)
    if levels is None:
        return _by_colour(census, remarks)
    filled = {colour: level for colour, level in levels.items() if census.flat[colour]}
    if len(levels) > _MANY and len(levels) > FEW_VALUES * len(filled) and _are_levels(sorted(filled.values())):
        levels = {colour: levels[colour] for colour in _without_edges(census, remarks)}
    return _by_value(levels, census, listing, remarks)


def _grey_levels(colours: list[int]) -> dict[int, int] | None:
    """Give each colour its grey level, if all are grey."""
    if any(colour > 0 and colour % GREY for colour in colours):
        return None
    return {colour: -colour if colour < 0 else colour // GREY for colour in colours}


def _places(census: Census) -> list[int] | None:
    """The places in use, if the masks share a palette whose places are class numbers.

    They are none if a program made the palette: it differs from file to file, has black anywhere but first, or is the
    web's, of which the masks use a few scattered places.
    """
    if not census.palette:
        return None
    palette = dict(census.palette)
    if len(palette) < len(census.palette):
        return None
    black = {place for place, colour in palette.items() if colour == 0}
    if len(palette) > 2:
        black.discard(IGNORED)  # as in Cityscapes' palette
    if black and 0 not in black:
        return None
    is_scattered = max(palette.keys() - {IGNORED}, default=0) >= _LEVELS_APART * len(palette)
    are_web_colours = not (channels_of(np.array(list(palette.values()))) % _WEB_STEP).any()
    return None if is_scattered and are_web_colours else sorted(palette)


def _by_listed_colours(census: Census, file: ClassFile, remarks: Remarks) -> MaskClasses:
    unlisted = [colour for colour in census.pixels if colour not in file.colours and colour != _VOC_VOID]
    if 2 * sum(census.pixels[colour] for colour in unlisted) > census.pixels.total():
        colour = max(unlisted, key=census.pixels.__getitem__)
        detail = f"{file.path!r} lacks most of the masks' colours, such as {colour_name(colour)} in"
        raise InvalidDataset(f"{detail} {census.first_seen[colour]!r}.", "bad_mask")
    sentence = f"In {{}} or more of the masks, colours that {file.path!r} does not list are ignored"
    remarks.add("mask_values_ignored", sentence, *(census.first_seen[colour] for colour in unlisted))
    names = list(dict.fromkeys(file.names.values()))[:MOST_CLASSES]
    names.sort(key=lambda name: not is_background(name))  # where a model with no names has it
    black = file.names[file.colours[0]] if 0 in file.colours else None
    if len(names) == 2 and not is_background(names[0]) and black == names[1]:
        names.reverse()  # so that black is the background
    numbers = {name: number for number, name in enumerate(names)}
    return MaskClasses([*names], {colour: numbers.get(file.names[at], IGNORED) for colour, at in file.colours.items()})


def _by_colour(census: Census, remarks: Remarks) -> MaskClasses:
    colours = sorted(census.pixels)
    if len(colours) > _MANY:
        colours = _without_edges(census, remarks)
    if len(colours) > 2 and _VOC_VOID in colours:
        colours.remove(_VOC_VOID)
    return _in_order({colour: colour_name(colour) for colour in colours}, census)


def _without_edges(census: Census, remarks: Remarks) -> list[int]:
    """The colours that fill some area."""
    colours = sorted(census.pixels)
    sentence = "In {} or more of the masks, colours that fill no area were taken for smoothed edges, and are ignored"
    remarks.add("mask_values_ignored", sentence, *(census.first_seen[c] for c in colours if not census.flat[c]))
    return [colour for colour in colours if census.flat[colour]]


def _are_levels(used: list[int]) -> bool:
    """Whether grey values, in rising order, are meant to be seen, and so are no class numbers."""
    highest = max((value for value in used if value not in (255, _WHITE_16)), default=0)
    return highest >= _LOWEST_LEVEL and bool(np.diff(used).min(initial=255) >= _LEVELS_APART)


def _two_tones(census: Census) -> list[Array] | None:
    """Find the dark and the light colour of masks whose other values are only smoothed edges, or a JPEG's noise."""
    white = 255 * GREY
    nearly_white = range(white - (_LEVELS_APART - 1) * GREY, white + 1, GREY)
    if len(census.pixels) > 2 and all(colour == 0 or colour in nearly_white for colour in census.pixels):
        return [np.array(0), np.array(white)]
    if min(census.pixels) < 0 or len(census.pixels) <= (2 if census.lossy else FEW_VALUES):
        return None
    colours, pixels = np.array(census.pixels.most_common()).T
    is_far = colour_distance(colours, colours[0]) > 2 * _NEAR
    if not is_far.any():
        return None
    dark, light = sorted((colours[0], colours[is_far][0]), key=lambda colour: channels_of(colour).sum())
    # Among class numbers, only 255 is far from 0.
    if not census.lossy and (colour_distance(colours, dark) > _NEAR).sum() < 3:
        return None
    if not census.lossy and not _are_blends(colours, dark, light):  # such as thin lines, which fill no area either
        return None
    apart = np.minimum(colour_distance(colours, dark), colour_distance(colours, light))
    is_other = apart > _NOISE
    flat = sum(census.flat[colour] for colour in colours[is_other].tolist())
    has_a_third_class = flat > 0.1 * pixels[is_other].sum()
    if has_a_third_class or pixels[apart > _NEAR].sum() > 0.3 * pixels.sum():
        return None
    return [dark, light]


def _nearer_tones(colours: list[int], tones: list[Array]) -> dict[int, int]:
    """Give each colour 1 if it is nearer to the light tone than to the dark one, and otherwise 0."""
    channels = channels_of(np.array(colours))
    from_dark, from_light = (np.square(channels - channels_of(tone)).sum(-1) for tone in tones)
    is_light = from_light < from_dark
    return dict(zip(colours, is_light.astype(int).tolist(), strict=True))


def _are_blends(colours: Array, dark: Array, light: Array) -> bool:
    """Whether all these colours lie near the line through two others."""
    offsets, step = channels_of(colours) - channels_of(dark), channels_of(light) - channels_of(dark)
    along = np.outer(offsets @ step / (step @ step), step)
    return bool(np.abs(offsets - along).max() <= 2 * _NEAR)


def _two_classes(numbers: dict[int, int], listing: ClassFile | None, light: int = 255) -> MaskClasses:
    """Background and foreground. `light` is the value that the foreground was uploaded as."""
    listed = [listing.names[number] for number in sorted(listing.names)] if listing else []
    foreground = [name for name in listed if not is_background(name)]
    if len(foreground) == 1:
        return MaskClasses([next(filter(is_background, listed), BACKGROUND), *foreground], numbers)
    if len(set(listed)) == len(listed) == 2:
        return MaskClasses([*listed], numbers)
    return MaskClasses([0, 1], numbers, values=[0, light])


def _by_value(values: dict[int, int], census: Census, listing: ClassFile | None, remarks: Remarks) -> MaskClasses:
    """Classes for grey levels or places in a palette. `values` has that number for each key of `MaskClasses`."""
    used = sorted(set(values.values()))
    white = _WHITE_16 if _WHITE_16 in used else 255
    as_numbers = {key: value for key, value in values.items() if value != white}
    highest = max(as_numbers.values(), default=0)
    names = _listed_names(listing, set(as_numbers.values()))
    is_black_and_white = highest == 0 and white in used
    if names and len(names) > 2 and not is_black_and_white:
        return MaskClasses(names, as_numbers)
    if highest == 0 or used[-1] == 1:
        numbers = {key: int(value > 0) for key, value in values.items()}
        return _two_classes(numbers, listing, 1 if highest else white)

    if len(used) == 2 or _are_levels(used) or highest >= MOST_CLASSES:
        classes = _in_order(dict(sorted(values.items(), key=lambda item: item[1])), census)
        if listing and len(set(listing.names.values())) == len(listing.names) == len(used):
            return replace(classes, names=[listing.names[number] for number in sorted(listing.names)])
    elif names:
        return MaskClasses(names, as_numbers)
    else:
        classes = MaskClasses([*range(highest + 1)], as_numbers)
    if listing:
        sentence = "The names in {} file were not used, since the masks have other classes"
        remarks.add("class_names_unused", sentence, listing.path)
    return classes


def _listed_names(listing: ClassFile | None, used: set[int]) -> list[Name] | None:
    """The names by class number, if a file has one for each number in use. It may leave the background out."""
    if not listing:
        return None
    listed = {number: name for number, name in listing.names.items() if number != IGNORED}
    if len(listed) in used and min(listed, default=1) == 0 and not any(map(is_background, listed.values())):
        listed = {number + 1: name for number, name in listed.items()}
    listed.setdefault(0, BACKGROUND)
    names: list[Name] = [listed.get(number, str(number)) for number in range(min(max(listed) + 1, MOST_CLASSES))]
    is_complete = used <= listed.keys() and max(listed) < MOST_CLASSES
    return names if is_complete and len(set(names)) == len(names) else None


def _in_order(names: Mapping[int, Name], census: Census) -> MaskClasses:
    """Make a class of each of these keys. Its name says what it was, so another dataset's classes can be matched."""
    if not 0 < len(names) <= MOST_CLASSES:
        raise too_many_values(census)
    classes = list(names.values())
    return MaskClasses(classes, {key: number for number, key in enumerate(names)}, values=classes)
