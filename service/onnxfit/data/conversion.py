"""Converts an uploaded dataset, of one file or several, to typed columns."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxfit.archives import check_unpacked_size, is_zip
from onnxfit.data.arrays.npy import convert_npy, is_npy
from onnxfit.data.arrays.npz import convert_npz
from onnxfit.data.arrays.safetensors import convert_safetensors, is_safetensors
from onnxfit.data.columns import open_dataset
from onnxfit.data.images.upload import convert_images, is_image_archive
from onnxfit.data.joining import ReadFile, matched_names, write_joined
from onnxfit.data.tables import convert_table, is_table
from onnxfit.errors import InvalidDataset, InvalidInput, TooLarge
from onnxfit.schemas.descriptions import FileInfo, Notice
from onnxfit.spec.tables import TableOptions, UnusedOptions

_MOST_OF_A_KIND = 3


@dataclass(frozen=True)
class Conversion:
    source: Path
    name: str
    target: Path
    options: TableOptions
    most_bytes: int
    first_name: str | None = None  # of several files; an .npy's column is called like it in all


def _table(each: Conversion) -> list[Notice]:
    return convert_table(each.source, each.name, each.target, each.options, each.most_bytes)


def _images(each: Conversion) -> list[Notice]:
    return convert_images(each.source, each.target, each.options, each.most_bytes)


def _npz(each: Conversion) -> list[Notice]:
    each.options.allow_only("an .npz file")
    convert_npz(each.source, each.target, each.most_bytes)
    return []


def _npy(each: Conversion) -> list[Notice]:
    each.options.allow_only("an .npy file")
    convert_npy(each.source, each.first_name or each.name, each.target, each.most_bytes)
    return []


def _safetensors(each: Conversion) -> list[Notice]:
    each.options.allow_only("a safetensors file")
    convert_safetensors(each.source, each.target, each.most_bytes)
    return []


def _converter(file: Path, most_bytes: int) -> Callable[[Conversion], list[Notice]] | None:
    """Any text passes for a table, so formats with a signature go before it."""
    if is_image_archive(file, most_bytes):
        return _images
    if is_npy(file):
        return _npy
    if is_safetensors(file):
        return _safetensors
    if is_table(file, most_bytes):
        return _table
    return _npz if is_zip(file) else None


def convert(each: Conversion) -> list[Notice]:
    if not each.source.stat().st_size:
        raise InvalidDataset(f"The dataset {each.name!r} is empty.")
    if not (converter := _converter(each.source, each.most_bytes)):
        raise InvalidDataset(
            f"The dataset {each.name!r} is in no format that onnxfit reads. Send a table (CSV, TSV, Parquet, Excel or "
            "JSON), arrays (such as .npz), or an archive of images.",
            "unsupported_format",
        )
    return converter(each)


def convert_several(whole: Conversion, sources: list[tuple[Path, str]]) -> tuple[list[FileInfo], list[Notice]]:
    """Each file is read by itself, and refused as soon as it is seen not to fit."""
    names = [name for _, name in sources]
    files: list[ReadFile] = []
    told: dict[tuple[str, str], list[str]] = {}  # for each warning's code and detail, the files that have it
    unused, size = set(whole.options.given), 0
    with TemporaryDirectory(dir=whole.target.parent) as folder:
        for number, (source, name) in enumerate(sources, 1):
            label = repr(name) if names.count(name) == 1 else f"{name!r} (file {number})"
            each = replace(whole, source=source, name=name, target=Path(folder, str(number)), first_name=names[0])
            try:
                options, notices = _convert_with_the_options_that_apply(each)
            except (InvalidInput, TooLarge) as refusal:
                raise type(refusal)(f"In {label}: {refusal.detail}", refusal.code) from None
            size += each.target.stat().st_size
            check_unpacked_size(size, whole.most_bytes, f"With {label}, the dataset")
            files.append(ReadFile(label, open_dataset(each.target)))
            matched_names(files[0], files[-1])
            unused -= set(options.given)
            for notice in notices:
                told.setdefault((notice.code, notice.detail), []).append(label)
        whole.options.allow_only("any of the files", *(set(whole.options.given) - unused))
        on_joining = write_joined(whole.target, files, whole.most_bytes)
    infos = [FileInfo(name=name, rows=file.dataset.rows) for name, file in zip(names, files, strict=True)]
    return infos, [*_by_file(told), *on_joining]


def _convert_with_the_options_that_apply(each: Conversion) -> tuple[TableOptions, list[Notice]]:
    try:
        return each.options, convert(each)
    except UnusedOptions as unused:
        return _convert_with_the_options_that_apply(replace(each, options=each.options.without(unused.names)))


def _by_file(told: dict[tuple[str, str], list[str]]) -> list[Notice]:
    """A year of files would have the same warning twelve times, so only the first few of each kind are spelt out."""
    notices, counts = [], Counter(code for code, _ in told)
    seen: Counter[str] = Counter()
    for (code, detail), labels in told.items():
        seen[code] += 1
        where = labels[0] + (f" and {len(labels) - 1} more" if len(labels) > 1 else "")
        if seen[code] == _MOST_OF_A_KIND < counts[code]:
            detail += f" There are {counts[code] - seen[code]:,} more warnings of this kind."
        if seen[code] <= _MOST_OF_A_KIND:
            notices.append(Notice(code=code, detail=f"In {where}: {detail}"))
    return notices
