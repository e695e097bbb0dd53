"""Converts an uploaded dataset to typed columns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxfit.data.arrays.npy import convert_npy, is_npy
from onnxfit.data.arrays.npz import convert_npz
from onnxfit.data.arrays.safetensors import convert_safetensors, is_safetensors
from onnxfit.data.columns import open_dataset
from onnxfit.data.images.upload import convert_images, is_image_archive
from onnxfit.data.tables import convert_table, is_table
from onnxfit.errors import InvalidDataset
from onnxfit.graph.files import is_zip
from onnxfit.messages import DatasetFile
from onnxfit.records import DatasetDescription, Notice
from onnxfit.settings import DEFAULT_MAX_UNPACKED_SIZE
from onnxfit.spec.tables import TableOptions


@dataclass(frozen=True)
class Conversion:
    source: Path
    name: str
    target: Path
    options: TableOptions
    most_bytes: int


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
    convert_npy(each.source, each.name, each.target, each.most_bytes)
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


def run(
    file: Path,
    name: str,
    scratch: Path,
    options: TableOptions | None = None,
    most_bytes: int = DEFAULT_MAX_UNPACKED_SIZE,
) -> DatasetFile:
    if not file.stat().st_size:
        raise InvalidDataset(f"The dataset {name!r} is empty.")
    if not (convert := _converter(file, most_bytes)):
        raise InvalidDataset(
            f"The dataset {name!r} is in no format that onnxfit reads. Send a table (CSV, TSV, Parquet, Excel or "
            "JSON), arrays (such as .npz), or an archive of images.",
            "unsupported_format",
        )
    path = scratch / "columns.tar"
    warnings = convert(Conversion(file, name, path, options or TableOptions(), most_bytes))
    dataset = open_dataset(path)
    return DatasetFile(path, DatasetDescription(rows=dataset.rows, columns=dataset.describe(), warnings=warnings))
