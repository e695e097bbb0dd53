"""Reads a Parquet file that holds its clips, as Hugging Face's datasets do: each as a file's bytes, with its path."""

from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxfit.data.audio.checked import CheckedClips
from onnxfit.data.audio.files import AUDIO
from onnxfit.data.audio.upload import with_the_usual_name
from onnxfit.data.columns import open_dataset
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.layouts import Upload, from_table, write_rows
from onnxfit.data.media.remarks import Remarks
from onnxfit.data.media.table import NamesTable, column_of_parts
from onnxfit.data.tables.parquet import PARQUET, convert_parquet, embedded_files
from onnxfit.data.tables.text_file import head_of
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

_ROWS_TRIED = 20


def is_parquet_of_clips(source: Path, most_bytes: int) -> bool:
    """Whether a file is Parquet, and has clips in it."""
    return head_of(source).startswith(PARQUET) and bool(_columns_of_clips(source, most_bytes))


def convert_parquet_of_clips(source: Path, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    """Store such a file as an archive with a table of names would be, and return the warnings."""
    archive = Archive(most_bytes)
    files: dict[str, list[str | None]] = {name: [] for name in _columns_of_clips(source, most_bytes)}
    with TemporaryDirectory(dir=target.parent) as folder:
        scratch = Path(folder)
        for row, cells in enumerate(embedded_files(source, most_bytes), 1):
            for name, paths in files.items():
                content = cells[name].content
                paths.append(f"{name}, row {row}" if content else None)
                if content:
                    archive.add(f"{name}, row {row}", content, scratch)

        warnings = convert_parquet(source, scratch / "table", options, most_bytes, blanked=files)
        dataset = open_dataset(scratch / "table")
        by_column = {name.strip(): paths for name, paths in files.items()}
        table = NamesTable([], dataset, by_column, warnings, column_of_parts(dataset))
        upload = Upload(archive, CheckedClips, list(archive.members), [], scratch, Remarks())
        return write_rows(target, with_the_usual_name(from_table(upload, table, {})), upload)


def _columns_of_clips(source: Path, most_bytes: int) -> list[str]:
    """Find the columns whose first files are audio. An MP3 file with no tags shows that only by its name."""
    found = {}
    for cells in islice(embedded_files(source, most_bytes), _ROWS_TRIED):
        for name, (content, path) in cells.items():
            if content and (AUDIO.signature.match(content) or AUDIO.has_suffix(path)):
                found[name] = True
    return list(found)
