"""Shows a stored dataset's first rows."""

from pathlib import Path

from onnxfit.data.columns import open_dataset
from onnxfit.data.preview import preview
from onnxfit.schemas.descriptions import Preview


def run(file: Path, rows: int, scratch: Path) -> Preview:
    return preview(open_dataset(file), rows)
