"""Pairs images with the files that annotate them, by their stems and the folders that they share."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from onnxfit.data.images.files import IMAGES
from onnxfit.data.media.paths import are_in_other_parts, folders_of, nearest_part, stem_of, wrapper_of
from onnxfit.errors import InvalidDataset, listed

_IMAGE_FOLDER = re.compile(r"(.*[-_ ])?(jpeg|png)?(images?|imgs?)([-_ ].*)?", re.IGNORECASE)


def plain_stem(path: str) -> str:
    """A file's name without its suffix, and without that of its image, as in `1.jpg.xml`."""
    return IMAGES.without_suffix(stem_of(path))


def lies_among_images(path: str) -> bool:
    """Whether one of a file's two innermost folders is called something like `images`."""
    return any(_IMAGE_FOLDER.fullmatch(folder) for folder in folders_of(path)[-2:])


def paired(
    images: Sequence[str],
    files: Sequence[str],
    image_stem: Callable[[str], str] = stem_of,
    file_stem: Callable[[str], str] = plain_stem,
) -> dict[str, str]:
    """Find each image's file of annotations. Refuses a file that fits several images, and several that fit one.

    Folders that only one side has, such as `images` and `labels`, play no role. The others must agree.
    """
    wrapper = wrapper_of([*images, *files])
    image_folders, file_folders = (
        {name for p in paths for name in folders_of(p, wrapper)} for paths in (images, files)
    )
    shared = image_folders & file_folders

    def key(path: str, stem: str, is_strict: bool) -> Hashable:
        folders = tuple(name for name in folders_of(path, wrapper) if name in shared)
        if is_strict:  # which tells `train_images/1.jpg` from `val_images/1.jpg`
            return folders, stem, nearest_part(path.removeprefix(wrapper))
        return folders, stem.casefold()

    pairs: dict[str, str] = {}
    for is_strict in (True, False):
        taken = set(pairs.values())
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for image in images:
            if image not in pairs:
                groups[key(image, image_stem(image), is_strict)][0].append(image)
        for file in files:
            if file not in taken:
                groups[key(file, file_stem(file), is_strict)][1].append(file)
        for some_images, some_files in groups.values():
            if some_images and some_files and not are_in_other_parts(some_images[0], some_files[0]):
                pairs |= _pairs_among(some_images, some_files, wrapper)
    return pairs


def _pairs_among(images: list[str], files: list[str], wrapper: str) -> dict[str, str]:
    """Pair the files of one stem. An image may have copies in other formats beside it, and previews elsewhere."""
    beside = [image for image in images if folders_of(image) == folders_of(files[0])]
    images = [image for image in images if lies_among_images(image.removeprefix(wrapper))] or beside or images
    if len(files) > 1:
        detail = f"Each of {listed(files)} could belong to the image {images[0]!r}. Keep one of them."
        raise InvalidDataset(detail, "unknown_image")
    if len({tuple(folders_of(image)) for image in images}) > 1:
        detail = f"{files[0]!r} could belong to any of {listed(images)}. Give it the same folders as its image."
        raise InvalidDataset(detail, "unknown_image")
    return dict.fromkeys(images, files[0])
