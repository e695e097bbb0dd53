"""An upload's clips, each of which has been decoded once."""

from collections.abc import Iterable

from onnxfit.data.audio.files import AUDIO, ClipFormat, checked_format
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.checked import CheckedFiles


class CheckedClips(CheckedFiles):
    """Clips of an archive that are known to decode. A shape is the samples and the channels."""

    medium = AUDIO

    def __init__(self, archive: Archive, paths: Iterable[str | None]) -> None:
        self.formats: dict[str, ClipFormat] = {}
        super().__init__(archive, paths)

    def _decoded_shape(self, path: str, content: bytes) -> tuple[int, ...]:
        found = self.formats[path] = checked_format(path, content)
        # Hours of silence take a few kilobytes as FLAC, so a clip counts as the 16-bit WAV that it would make.
        self.archive.count(max(0, 2 * found.samples * found.channels - len(content)))
        return found.samples, found.channels

    def _prefix(self, path: str) -> bytes:
        return self.formats[path].as_prefix()
