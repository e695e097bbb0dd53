"""Converts an uploaded dataset to typed columns."""

from pathlib import Path

from onnxfit.data.columns import open_dataset
from onnxfit.data.npz import convert_npz
from onnxfit.errors import InvalidDataset
from onnxfit.graph.files import is_zip
from onnxfit.messages import DatasetFile
from onnxfit.records import DatasetDescription


def run(file: Path, name: str, scratch: Path) -> DatasetFile:
    if not file.stat().st_size:
        raise InvalidDataset(f"The dataset {name!r} is empty.")
    if not is_zip(file):
        raise InvalidDataset(
            f"The dataset {name!r} is not an .npz file. Save it with `numpy.savez`, one array for each column.",
            "unsupported_format",
        )
    path = scratch / "columns.tar"
    convert_npz(file, path)
    dataset = open_dataset(path)
    return DatasetFile(path, DatasetDescription(rows=dataset.rows, columns=dataset.describe(), warnings=[]))
