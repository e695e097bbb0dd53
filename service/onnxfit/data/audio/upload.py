"""Makes a dataset's rows of an archive of audio: clips with labels, with spans of time, or in pairs."""

from dataclasses import replace

import numpy as np

from onnxfit.data.audio import spans
from onnxfit.data.audio.checked import CheckedClips
from onnxfit.data.audio.files import AUDIO
from onnxfit.data.audio.pairs import CLEAN, NOISY, paired_clips
from onnxfit.data.audio.segments import from_segments, segment_fields
from onnxfit.data.audio.span_files import spans_in_files
from onnxfit.data.audio.span_tables import SpanTable, cells_of, span_table
from onnxfit.data.columns import ColumnSource, RaggedSource
from onnxfit.data.lazy import TextColumn
from onnxfit.data.media.layouts import Rows, Upload, from_table, from_table_or_folders
from onnxfit.data.media.own_parts import Claims, parts_by_folder, settled_parts
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidDataset
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

SpansByClip = dict[str, list[spans.Span]]


def rows_of_clips(upload: Upload, options: TableOptions) -> Rows:
    """Find the archive's layout, and read it."""
    in_files, label_files = spans_in_files(upload)
    table = upload.table(options, [path for path in upload.others if path not in label_files])
    if table and (fields := segment_fields(table)):
        rows = from_segments(upload, table, fields)
    elif table and (in_table := span_table(table)):
        rows = _from_span_table(upload, in_table)
    elif in_files:
        rows = from_table(upload, table, {}) if table else _of_all_clips(upload, list(in_files), {})
        rows = _with_spans(upload, replace(rows, read=rows.read | label_files), in_files)
    elif not table and (pairs := paired_clips(upload.files)):
        rows = _from_pairs(upload, pairs)
    else:
        rows = from_table_or_folders(upload, table, options)
    if not table:
        options.allow_only("an archive with no table of file names")
    return with_the_usual_name(rows)


def with_the_usual_name(rows: Rows) -> Rows:
    """Call a table's only column of clips `audio`, unless another has that name."""
    of_clips = [each for each in rows.columns if isinstance(each, RaggedSource) and each.kind == AUDIO.kind]
    if len(of_clips) > 1 or any(each.name == AUDIO.kind for each in rows.columns):
        return rows
    columns = [replace(each, name=AUDIO.kind) if each is of_clips[0] else each for each in rows.columns]
    return replace(rows, columns=columns)


def _from_pairs(upload: Upload, pairs: dict[str, str]) -> Rows:
    noisy, clean = list(pairs), list(pairs.values())
    lone = sorted(set(upload.files).difference(noisy, clean))
    upload.remarks.leave_out("clips_unused", "have no noisy or clean clip of the same name", *lone)
    claims, lists = replace(upload, files=noisy).claims_of_lists()
    parts = settled_parts(noisy, claims, parts_by_folder(noisy, needs_two=True), AUDIO, upload.remarks)
    checked = CheckedClips(upload.archive, [*noisy, *clean])
    seconds = {path: found.seconds for path, found in checked.formats.items()}
    uneven = [path for path in noisy if abs(seconds[path] - seconds[pairs[path]]) > spans.LEEWAY]
    sentence = "{} of the noisy clips differ in length from their clean ones, and may not be the same sound"
    upload.remarks.add("pairs_differ", sentence, *uneven)
    return Rows(
        [checked.column(NOISY, noisy), checked.column(CLEAN, clean)], list(pairs.items()), checked, parts, lists
    )


def _from_span_table(upload: Upload, found: SpanTable) -> Rows:
    """Make a row of each clip, with its spans and with the table's columns that have one value for it."""
    table = found.table
    named = [clip for clip in found.clips if clip]
    rows = _of_all_clips(upload, named, table.claims)
    assert isinstance(rows.checked, CheckedClips)
    try:
        rows = _with_spans(upload, rows, found.by_clip(rows.checked.formats))
    except InvalidDataset as refusal:
        # A table of whole clips may say where in a longer recording each was cut from, as UrbanSound8K's does.
        is_of_whole_clips = len(set(named)) == len(named) and len(table.dataset.columns) > 4
        if found.column_of_lists or not is_of_whole_clips:
            raise
        rows = from_table(upload, table, {})
        notice = Notice(code="annotations_unused", detail=f"The times were not taken for spans. {refusal.detail}")
        return replace(rows, warnings=(*rows.warnings, notice))
    left_out = {*table.files, found.column_of_lists, *(column.name for column in rows.columns)}
    kept = {name: _by_clip(name, found, rows) for name in table.dataset.columns if name not in left_out}
    lost = [name for name, column in kept.items() if column is None and name not in found.columns]
    sentence = "Left out: {} of the table's columns, which differ between a clip's spans. Call their labels `label`"
    upload.remarks.add("columns_left_out", sentence, *lost)
    columns = [*rows.columns, *filter(None, kept.values())]
    return replace(rows, columns=columns, read={*rows.read, *table.paths}, warnings=tuple(table.warnings))


def _of_all_clips(upload: Upload, annotated: list[str], claims: Claims) -> Rows:
    """Make a row of each clip. One that has no spans counts, unless it lies in a part in which none has any."""
    folders = parts_by_folder(upload.files, needs_two=True)
    with_spans = {folders.get(path) for path in annotated}
    paths = [path for path in upload.files if path not in folders or folders[path] in with_spans]
    upload.remarks.leave_out("clips_unused", "lie in a part with no spans", *sorted(set(upload.files) - set(paths)))
    lists: set[str] = set()
    if claims:
        claims = {path: claims.get(path) or {folders.get(path, Part.TRAIN)} for path in paths}
    else:
        claims, lists = upload.claims_of_lists()
    parts = settled_parts(paths, claims, folders, AUDIO, upload.remarks)
    checked = CheckedClips(upload.archive, paths)
    return Rows([checked.column(AUDIO.kind, paths)], [(path,) for path in paths], checked, parts, lists)


def _with_spans(upload: Upload, rows: Rows, by_clip: SpansByClip) -> Rows:
    """Add the column `spans`. Refuses a span that starts after its clip's end."""
    assert isinstance(rows.checked, CheckedClips)
    paths = [row[0] if row else "" for row in rows.files]
    for path in filter(by_clip.get, paths):
        last, seconds = max(by_clip[path]), rows.checked.formats[path].seconds
        if last.start > seconds + spans.LEEWAY or last.end > 100 * (seconds + 1):
            raise InvalidDataset(
                f"The clip {path!r} lasts {seconds:g} s, but has a span from {last.start:g} to {last.end:g} s. "
                + spans.UNITS_OF_TIMES,
                "bad_annotation",
            )
    sentence = "{} of the clips are not annotated, and count as having no spans"
    upload.remarks.add("clips_without_spans", sentence, *(path for path in paths if path and path not in by_clip))
    name = spans.KIND
    while any(column.name == name for column in rows.columns):
        name += "_"
    return replace(rows, columns=[*rows.columns, spans.spans_column(name, (by_clip.get(path, []) for path in paths))])


def _by_clip(name: str, found: SpanTable, rows: Rows) -> ColumnSource | RaggedSource | None:
    """Make a column with a value for each clip, if all of a clip's rows agree. One that has no rows lacks it."""
    column = found.table.dataset.columns[name]
    if column.ndim > 1:
        return None
    is_text = isinstance(column, TextColumn)
    cells = cells_of(column)
    values = dict(zip(found.clips, cells, strict=True))
    if any(str(values[clip]) != str(cell) for clip, cell in zip(found.clips, cells, strict=True)):
        return None
    by_row = [values.get(path, "" if is_text else np.nan) for (path,) in rows.files]
    if isinstance(column, TextColumn):
        facts = {fact: value for fact, value in column.facts.items() if fact in ("names_parts", "lists")}
        return replace(RaggedSource.of_texts(name, by_row), facts=facts)
    numbers = np.array(by_row)
    return ColumnSource(name, numbers.dtype, numbers.shape, [numbers.data])
