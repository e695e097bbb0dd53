"""Decodes each of an upload's files once, so that none fails during training, and makes a column of them."""

import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, TypeVar

import numpy as np
from PIL.Image import DecompressionBombWarning

from onnxfit.archives import check_unpacked_size
from onnxfit.data.columns import RaggedSource
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.medium import Medium
from onnxfit.data.media.prefetching import decoding_threads

Item = TypeVar("Item")
Result = TypeVar("Result")
_FILES_AT_ONCE = 64


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Do some work on each of many files, a few at a time. The results keep their order."""
    with ThreadPoolExecutor(decoding_threads()) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", DecompressionBombWarning)  # such an image is refused
        for start in range(0, len(items), _FILES_AT_ONCE):
            yield from pool.map(work, items[start : start + _FILES_AT_ONCE])


def shared_shape(shapes: Iterable[Sequence[int]]) -> list[int | None]:
    """The sizes that all these shapes have, with None where they differ."""
    return [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=True)]


class CheckedFiles(ABC):
    """Files of an archive that are known to decode. `shapes` and `digests` are by path."""

    medium: ClassVar[Medium]

    def __init__(self, archive: Archive, paths: Iterable[str | None]) -> None:
        self.archive = archive
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.digests: dict[str, bytes] = {}
        distinct = sorted(set(filter(None, paths)))
        for path, (shape, digest) in zip(distinct, in_threads(self._check, distinct), strict=True):
            self.shapes[path], self.digests[path] = shape, digest

    @abstractmethod
    def _decoded_shape(self, path: str, content: bytes) -> tuple[int, ...]:
        """Decode a whole file and return its shape, or refuse it by its name. Several threads may call it at once."""

    def _prefix(self, path: str) -> bytes:
        """What is stored in front of a file's own bytes."""
        return b""

    def column(self, name: str, paths: Sequence[str | None]) -> RaggedSource:
        """Make a column of these files. None is a missing value."""
        sizes = [len(self._prefix(path)) + self.archive.members[path].size if path else 0 for path in paths]
        what = f"With a copy of each {self.medium.noun} for each of its rows, the archive"
        check_unpacked_size(sum(sizes), self.archive.most_bytes, what)
        shape = shared_shape({self.shapes[path] for path in paths if path})
        content = (self._prefix(path) + self.archive.read(path) for path in paths if path)
        return RaggedSource(name, self.medium.kind, np.cumsum([0, *sizes]), content, {"shape": shape})

    def _check(self, path: str) -> tuple[tuple[int, ...], bytes]:
        content = self.archive.read(path)
        return self._decoded_shape(path, content), hashlib.sha256(content).digest()
