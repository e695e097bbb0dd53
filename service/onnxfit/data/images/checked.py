"""Decodes each of an upload's images once, so that none fails during training, and makes a column of them."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from PIL.Image import DecompressionBombWarning

from onnxfit.archives import check_unpacked_size
from onnxfit.data.columns import RaggedSource
from onnxfit.data.images.archive import Archive
from onnxfit.data.images.decoded import decoding_threads
from onnxfit.data.images.files import checked_shape

Item = TypeVar("Item")
Result = TypeVar("Result")
_FILES_AT_ONCE = 64


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Do some work on each of many images, a few at a time. The results keep their order."""
    with ThreadPoolExecutor(decoding_threads()) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", DecompressionBombWarning)  # such an image is refused
        for start in range(0, len(items), _FILES_AT_ONCE):
            yield from pool.map(work, items[start : start + _FILES_AT_ONCE])


def shared_shape(shapes: Iterable[Sequence[int]]) -> list[int | None]:
    """The sizes that all these shapes have, with None where they differ."""
    return [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=True)]


class CheckedImages:
    """Images of an archive that are known to decode. `shapes` and `digests` are by path."""

    def __init__(self, archive: Archive, paths: Iterable[str | None]) -> None:
        self.archive = archive
        self.shapes: dict[str, tuple[int, int, int]] = {}
        self.digests: dict[str, bytes] = {}
        distinct = sorted(set(filter(None, paths)))
        for path, (shape, digest) in zip(distinct, in_threads(self._check, distinct), strict=True):
            self.shapes[path], self.digests[path] = shape, digest

    def size_of(self, path: str) -> tuple[int, int]:
        """An image's width and height, when it stands upright."""
        height, width, _ = self.shapes[path]
        return width, height

    def column(self, name: str, paths: Sequence[str | None]) -> RaggedSource:
        """Make a column of these files. None is a missing value."""
        sizes = [self.archive.members[path].size if path else 0 for path in paths]
        what = "With a copy of an image for each of its rows, the archive"
        check_unpacked_size(sum(sizes), self.archive.most_bytes, what)
        shape = shared_shape({self.shapes[path] for path in paths if path})
        content = (self.archive.read(path) for path in paths if path)
        return RaggedSource(name, "image", np.cumsum([0, *sizes]), content, {"shape": shape})

    def _check(self, path: str) -> tuple[tuple[int, int, int], bytes]:
        content = self.archive.read(path)
        return checked_shape(path, content), hashlib.sha256(content).digest()
