"""Reads spans from the label files beside the clips: Audacity's, and RTTM."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from onnxfit.data.audio.span_fields import checked_span
from onnxfit.data.audio.spans import Span
from onnxfit.data.media.layouts import Upload
from onnxfit.data.media.names import FileIndex
from onnxfit.errors import InvalidDataset

_LARGEST_FILE = 2**26
_LABEL_FILE = re.compile(r"(.*?)(?:[-_. ]labels?)?\.(?:txt|lab)", re.IGNORECASE)
_WHOLE_NUMBERS = re.compile(r"[\d ]+")
_TWO_TIMES = re.compile(r"\d[\d.,]*\s+\d[\d.,]*(\s|$)")


def spans_in_files(upload: Upload) -> tuple[dict[str, list[Span]], set[str]]:
    """Read the label files of an archive. Returns the spans of each clip that they name, and the files' paths."""
    index = FileIndex(upload.files, upload.medium)
    spans: dict[str, list[Span]] = defaultdict(list)
    read = set()
    for path in upload.others:
        if path.lower().endswith(".rttm"):
            for clip, span in _rttm(upload, path, index):
                spans[clip].append(span)
            read.add(path)
        elif (labelled := _clip_labelled_by(path, index)) and (own := _label_track(upload, path)) is not None:
            spans[labelled] += own
            read.add(path)
    if not any(spans.values()):
        return {}, set()
    return spans, read


def _clip_labelled_by(path: str, index: FileIndex) -> str | None:
    match = _LABEL_FILE.fullmatch(path)
    clips = index.closest(match[1], path) if match else []
    return clips[0] if len(clips) == 1 else None


def _lines(upload: Upload, path: str) -> list[tuple[int, str]]:
    lines = enumerate(upload.archive.text(path, _LARGEST_FILE).splitlines(), 1)
    # Audacity writes a label's frequencies on a line of their own, after a backslash.
    return [(number, line.strip()) for number, line in lines if line.strip() and not line.startswith(("\\", ";", "#"))]


def _label_track(upload: Upload, path: str) -> list[Span] | None:
    """Read lines of a start, an end and perhaps a label. Returns None for other text, such as a transcript."""
    lines = _lines(upload, path)
    if lines and (not _TWO_TIMES.match(lines[0][1][:200]) or _are_spoken_numbers(lines)):
        return None
    spans = []
    for number, line in lines:
        start, end, label = [*line.split(None, 2), "", ""][:3]
        try:
            spans.append(checked_span(start, end, label))
        except ValueError as error:
            raise _fault(path, number, error) from None
    return spans


def _are_spoken_numbers(lines: list[tuple[int, str]]) -> bool:
    """Whether a file is a transcript such as `4 0 7`. Labels' times have tabs or fractions."""
    return len(lines) == 1 and bool(_WHOLE_NUMBERS.fullmatch(lines[0][1][:200]))


def _rttm(upload: Upload, path: str, index: FileIndex) -> Iterator[tuple[str, Span]]:
    """Yield each turn of a speaker, with its clip."""
    for number, line in _lines(upload, path):
        fields = line.split()
        if fields[0] != "SPEAKER":
            continue
        try:
            if len(fields) < 8:
                raise ValueError("a line of RTTM has at least 8 fields")
            _, name, _, start, duration, _, _, speaker = fields[:8]
            clips = index.closest(name[:1024], path) or index.closest(posixpath.splitext(path)[0], path)
            if len(clips) != 1:
                raise ValueError(f"{name[:200]!r} names no clip in the archive, or several")
            span = checked_span(start, float(start) + float(duration), speaker.removeprefix("<NA>"))
        except ValueError as error:
            raise _fault(path, number, error) from None
        yield clips[0], span


def _fault(path: str, number: int, error: ValueError) -> InvalidDataset:
    return InvalidDataset(f"{path!r}, line {number}: {str(error)[:400]}.", "bad_annotation")
