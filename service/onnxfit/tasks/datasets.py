"""The tasks on a dataset alone. They need no torch."""

from onnxfit.data.columns import open_dataset
from onnxfit.data.conversion import Conversion, convert, convert_several
from onnxfit.data.dates import date_notices
from onnxfit.data.preview import class_counts, preview, rows_by_part
from onnxfit.schemas.descriptions import DatasetDescription, FileInfo, Preview
from onnxfit.schemas.job_protocol import DatasetFile
from onnxfit.schemas.tasks import PreviewDataset, ReadDataset


@ReadDataset.implementation
def read_dataset(task: ReadDataset) -> DatasetFile:
    """Convert uploaded files into the stored column format, and describe the columns."""
    conversion = Conversion(task.file, task.filename, task.scratch / "columns.tar", task.options, task.most_bytes)
    files: list[FileInfo] = []
    if task.more:
        files, warnings = convert_several(conversion, [(task.file, task.filename), *task.more])
    else:
        warnings = convert(conversion)
    dataset = open_dataset(conversion.target)
    warnings += date_notices(dataset)
    description = DatasetDescription(
        rows=dataset.rows,
        columns=dataset.describe(),
        warnings=warnings,
        files=files,
        parts=rows_by_part(dataset),
        classes=class_counts(dataset),
    )
    return DatasetFile(conversion.target, description)


@PreviewDataset.implementation
def preview_dataset(task: PreviewDataset) -> Preview:
    return preview(open_dataset(task.file), task.rows)
