"""Converts an uploaded dataset, of one file or several, to typed columns."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxfit.archives import check_unpacked_size, is_zip
from onnxfit.data.archive_upload import convert_media, is_media_archive
from onnxfit.data.arrays.npy import convert_npy, is_npy
from onnxfit.data.arrays.npz import convert_npz
from onnxfit.data.arrays.safetensors import convert_safetensors, is_safetensors
from onnxfit.data.audio.files import AUDIO
from onnxfit.data.audio.in_parquet import convert_parquet_of_clips, is_parquet_of_clips
from onnxfit.data.columns import open_dataset
from onnxfit.data.joining.files import ConvertedFile, matched_names, write_joined
from onnxfit.data.parts import parts_named
from onnxfit.data.tables import convert_table, is_table
from onnxfit.data.tables.text_file import head_of
from onnxfit.errors import InvalidDataset, InvalidInput, TooLarge
from onnxfit.schemas.descriptions import FileInfo, Notice
from onnxfit.spec.tables import TableOptions, UnusedOptions

_MOST_OF_A_KIND = 3
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz)\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Conversion:
    """One file to convert: where it is, what the user called it, and where its dataset goes."""

    source: Path
    name: str
    target: Path
    options: TableOptions
    most_bytes: int
    first_name: str | None = None  # of several files; an .npy's column is called like it in all


def _table(upload: Conversion) -> list[Notice]:
    return convert_table(upload.source, upload.name, upload.target, upload.options, upload.most_bytes)


def _media(upload: Conversion) -> list[Notice]:
    return convert_media(upload.source, upload.target, upload.options, upload.most_bytes)


def _parquet_of_clips(upload: Conversion) -> list[Notice]:
    return convert_parquet_of_clips(upload.source, upload.target, upload.options, upload.most_bytes)


def _npz(upload: Conversion) -> list[Notice]:
    upload.options.allow_only("an .npz file")
    convert_npz(upload.source, upload.target, upload.most_bytes)
    return []


def _npy(upload: Conversion) -> list[Notice]:
    upload.options.allow_only("an .npy file")
    convert_npy(upload.source, upload.first_name or upload.name, upload.target, upload.most_bytes)
    return []


def _safetensors(upload: Conversion) -> list[Notice]:
    upload.options.allow_only("a safetensors file")
    convert_safetensors(upload.source, upload.target, upload.most_bytes)
    return []


def _converter(file: Path, options: TableOptions, most_bytes: int) -> Callable[[Conversion], list[Notice]] | None:
    """Choose a file's converter by its content. Any text passes for a table, so formats with a signature go first."""
    if is_media_archive(file, most_bytes):
        return _media
    if is_npy(file):
        return _npy
    if is_safetensors(file):
        return _safetensors
    if is_parquet_of_clips(file, most_bytes):
        return _parquet_of_clips
    if is_table(file, options, most_bytes):
        return _table
    if is_zip(file):
        return _npz
    return None


def convert(upload: Conversion) -> list[Notice]:
    """Store one file as a dataset, and return the warnings."""
    if not upload.source.stat().st_size:
        raise InvalidDataset(f"The dataset {upload.name!r} is empty.")
    if AUDIO.signature.match(head_of(upload.source)):
        detail = f"The dataset {upload.name!r} is one audio file, which has no targets. Send a folder or an archive."
        raise InvalidDataset(f"{detail} {AUDIO.layouts}", "no_labels")
    if not (converter := _converter(upload.source, upload.options, upload.most_bytes)):
        raise InvalidDataset(
            f"The dataset {upload.name!r} is in no format that onnxfit reads. Send a table (CSV, TSV, Parquet, Excel "
            "or JSON), CoNLL, arrays (such as .npz), or an archive of images or of audio.",
            "unsupported_format",
        )
    return converter(upload)


def convert_several(whole: Conversion, sources: list[tuple[Path, str]]) -> tuple[list[FileInfo], list[Notice]]:
    """Store several files as one dataset. Returns each file's description, and the warnings.

    Each file is read by itself, and refused as soon as its columns are seen not to match the first one's.
    """
    names = [name for _, name in sources]
    stems = {name: _ARCHIVE_SUFFIX.sub("", name)[-100:] for name in names}
    parts = parts_named(stems.values())
    files: list[ConvertedFile] = []
    warned: dict[tuple[str, str], list[str]] = {}  # for each warning's code and detail, the files that have it
    unused = set(whole.options.given)
    size = 0
    with TemporaryDirectory(dir=whole.target.parent) as folder:
        for number, (source, name) in enumerate(sources, 1):
            label = repr(name)
            if names.count(name) > 1:
                label += f" (file {number})"
            part = replace(whole, source=source, name=name, target=Path(folder, str(number)), first_name=names[0])
            try:
                options, notices = _convert_with_the_options_that_apply(part)
            except (InvalidInput, TooLarge) as refusal:
                raise type(refusal)(f"In {label}: {refusal.detail}", refusal.code) from None
            size += part.target.stat().st_size
            check_unpacked_size(size, whole.most_bytes, f"With {label}, the dataset")
            files.append(ConvertedFile(label, open_dataset(part.target), parts.get(stems[name])))
            matched_names(files[0], files[-1])
            unused -= set(options.given)
            for notice in notices:
                warned.setdefault((notice.code, notice.detail), []).append(label)
        whole.options.allow_only("any of the files", *(set(whole.options.given) - unused))
        on_joining = write_joined(whole.target, files, whole.most_bytes)
    infos = [FileInfo(name=name, rows=file.dataset.rows) for name, file in zip(names, files, strict=True)]
    return infos, [*_by_file(warned), *on_joining]


def _convert_with_the_options_that_apply(upload: Conversion) -> tuple[TableOptions, list[Notice]]:
    """Convert one of several files, dropping the options that its format does not take."""
    try:
        return upload.options, convert(upload)
    except UnusedOptions as unused:
        return _convert_with_the_options_that_apply(replace(upload, options=upload.options.without(unused.names)))


def _by_file(warned: dict[tuple[str, str], list[str]]) -> list[Notice]:
    """Name the files in each warning. Only the first few of each kind are kept, as a year of files may have twelve."""
    notices = []
    counts = Counter(code for code, _ in warned)
    seen: Counter[str] = Counter()
    for (code, detail), labels in warned.items():
        seen[code] += 1
        where = labels[0]
        if len(labels) > 1:
            where += f" and {len(labels) - 1} more"
        if seen[code] == _MOST_OF_A_KIND < counts[code]:
            detail += f" There are {counts[code] - seen[code]:,} more warnings of this kind."
        if seen[code] <= _MOST_OF_A_KIND:
            notices.append(Notice(code=code, detail=f"In {where}: {detail}"))
    return notices
