"""Cuts a row out of a longer recording, where a table gives each utterance its times."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from onnxfit.data.audio.files import Recording, open_recording
from onnxfit.data.audio.span_fields import SpanFields
from onnxfit.data.audio.span_tables import cells_of, span_fields
from onnxfit.data.audio.spans import LEEWAY, UNITS_OF_TIMES, Span
from onnxfit.data.media.layouts import Rows, Upload, from_table
from onnxfit.data.media.names import mostly
from onnxfit.data.media.table import NamesTable
from onnxfit.data.transcripts import TRANSCRIPT_NAMES
from onnxfit.errors import InvalidDataset, listed
from onnxfit.schemas.descriptions import Notice


def segment_fields(table: NamesTable) -> SpanFields | None:
    """Find the times of a table whose rows are segments: one with transcripts, or a manifest of NeMo's."""
    if len(table.files) != 1:
        return None
    names = {name.casefold(): name for name, column in table.dataset.columns.items() if column.ndim == 1}
    if fields := span_fields(table):
        return replace(fields, label=None) if names.keys() & TRANSCRIPT_NAMES else None
    if "offset" in names and "duration" in names:
        return SpanFields(names["offset"], names["duration"], None)
    return None


def from_segments(upload: Upload, table: NamesTable, fields: SpanFields) -> Rows:
    """Make a row of each of the table's, with only its own stretch of its clip."""
    ((column, clips),) = table.files.items()
    if _are_cut_already(upload, table, fields):
        return from_table(upload, table, {})
    segments = list(clips)
    for row, path, span, recording in _rows(upload, table, fields):
        if span is None:
            continue
        if span.start >= min(span.end, recording.seconds) or span.end > 2 * recording.seconds + LEEWAY:
            cause = f"{path!r} lasts {recording.seconds:g} s, and has no segment from {span.start:g} to {span.end:g} s"
            raise _fault(table, row, f"{cause}. {UNITS_OF_TIMES}")
        segments[row] = name = f"{path}#t={span.start:.3f},{span.end:.3f}"
        if name not in upload.archive.members:
            upload.archive.add(name, recording.cut(span.start, span.end), upload.scratch)

    of_clips, lists = upload.claims_of_lists()
    pairs = zip(segments, clips, strict=True)
    claims = {segment: of_clips[clip] for segment, clip in pairs if segment and clip in of_clips}
    unnamed = sorted(set(upload.files).difference(clips))
    rows = from_table(replace(upload, files=unnamed), replace(table, files={column: segments}), claims)
    detail = (
        f"Each row was cut out of its clip, by {fields.start!r} and {fields.end!r}. To train on the frames of whole "
        "clips instead, give a table with a `start`, an `end` and no transcripts."
    )
    return replace(rows, read=rows.read | lists, warnings=(*rows.warnings, Notice(code="segments_cut", detail=detail)))


def _are_cut_already(upload: Upload, table: NamesTable, fields: SpanFields) -> bool:
    """Whether each clip is one row's segment, so that the times tell where in some longer recording it was."""
    (clips,) = table.files.values()
    named = list(filter(None, clips))
    if len(set(named)) < len(named):
        return False
    return mostly(
        span is None or span.start > recording.seconds or abs(span.end - span.start - recording.seconds) < LEEWAY / 2
        for _, _, span, recording in _rows(upload, table, fields)
    )


def _rows(upload: Upload, table: NamesTable, fields: SpanFields) -> Iterator[tuple[int, str, Span | None, Recording]]:
    """Yield each row's index, its clip's path, its times and the open clip. Each clip is opened once."""
    (clips,) = table.files.values()
    cells = {name: cells_of(table.dataset.columns[name]) for name in (fields.start, fields.end)}
    rows_by_clip = defaultdict(list)
    for row, path in enumerate(clips):
        if path:
            rows_by_clip[path].append(row)
    for path, rows in rows_by_clip.items():
        with open_recording(path, upload.archive.read(path)) as recording:
            for row in rows:
                try:
                    span = fields.segment({name: values[row] for name, values in cells.items()}, recording.rate)
                except ValueError as error:
                    raise _fault(table, row, f"{str(error)[:400]}.") from None
                yield row, path, span, recording


def _fault(table: NamesTable, row: int, cause: str) -> InvalidDataset:
    return InvalidDataset(f"{listed(table.paths)}, row {row + 1}: {cause}", "bad_annotation")
