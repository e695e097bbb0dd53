"""Turns data, however it is held, into files to upload."""

import os
import tarfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from onnxfit.client.ids import stored_id
from onnxfit.client.records import are_records, records_of_columns, records_of_frame, stage_records
from onnxfit.client.staging import FileSource, Staged, is_file_source, new_file, stage_file
from onnxfit.errors import InvalidDataset, first_line

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import ArrayLike, NDArray

_FEATURES, _TARGET = "X", "target"
_WHAT_DATA_IS = "Data is a path, a data frame, a dict of arrays, a tuple (features, target) or a list of these"


class DataFrame(Protocol):
    """A data frame of pandas or Polars, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


Features: TypeAlias = "DataFrame | Mapping[str, ArrayLike] | NDArray[Any]"
OneSource: TypeAlias = "FileSource | Features | tuple[Features | ArrayLike, ArrayLike]"
DataSource: TypeAlias = "OneSource | Sequence[OneSource] | Sequence[Mapping[str, Any]]"


def stage_data(data: Any, scratch: Path) -> Staged:
    """Write data to files in `scratch`, unless it is in files already.

    A list is several sources, whose rows follow each other, unless it holds records. So is a tuple of files, which
    cannot be a pair of features and target.
    """
    is_several = isinstance(data, list) or (isinstance(data, tuple) and all(map(_is_file, data)))
    if not is_several:
        return _stage_one(data, scratch)
    if not data:
        raise InvalidDataset("The list of data files is empty.")
    if are_records(data):
        return stage_records(data, scratch)
    for source in data:
        if id := stored_id(source, "data"):
            raise InvalidDataset(f"{id} is stored already, so it cannot be one of several files. Give its file.")
        # Bare arrays are more likely rows, or features and a target, than parts of a dataset.
        if not (_is_file(source) or _is_frame(source) or isinstance(source, Mapping | tuple)):
            raise InvalidDataset(f"{_WHAT_DATA_IS}, not list of {type(source).__name__}.")
    first, *others = (_stage_one(source, scratch) for source in data)
    return replace(first, following=tuple(others))


def _stage_one(data: Any, scratch: Path) -> Staged:
    if isinstance(data, Staged):
        return data
    if isinstance(data, str | os.PathLike) and str(data) and (folder := Path(data).expanduser()).is_dir():
        return _from_folder(folder, scratch)
    if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in (".yaml", ".yml"):
        raise InvalidDataset(
            f"{str(data)!r} only describes a dataset. Give the folder that holds it, with its images and labels.",
            "unsupported_format",
        )
    if _is_file(data):
        return stage_file(data, "data", "data", scratch)
    if isinstance(data, tuple) and len(data) == 2:
        return _from_pair(*data, scratch)
    if _is_frame(data):
        records = records_of_frame(data) if _is_pandas(data) else None
        return _from_table(_table_of(data), scratch) if records is None else stage_records(records, scratch)
    if hasattr(type(data), "features") and hasattr(type(data), "with_format"):  # a dataset of Hugging Face's
        table = data.with_format("arrow")[:]
        return _from_table(table.replace_schema_metadata(data.features.arrow_schema.metadata), scratch)
    if isinstance(data, Mapping):
        rows = records_of_columns(data)
        return _from_arrays(data, scratch) if rows is None else stage_records(rows, scratch)
    if hasattr(data, "__array__"):
        array = _array_of("data", data)
        columns = {name: array[name] for name in array.dtype.names} if array.dtype.names else {"data": array}
        return _from_arrays(columns, scratch)
    raise InvalidDataset(f"{_WHAT_DATA_IS}, not {type(data).__name__}.")


def _is_file(data: object) -> bool:
    return not _is_frame(data) and is_file_source(data)  # a frame has an attribute for each column, `read` included


def _is_frame(data: object) -> bool:
    return hasattr(type(data), "columns")


def _is_pandas(frame: object) -> bool:
    return hasattr(type(frame), "iloc")


def _from_folder(folder: Path, scratch: Path) -> Staged:
    def unless_hidden(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name.startswith(".") else member  # .git alone may outweigh the images

    staged = new_file(f"{os.fsencode(folder.resolve().name).decode(errors='replace')}.tar", scratch)
    try:
        with tarfile.open(staged.path, "w", dereference=True) as archive:
            archive.add(folder, ".", filter=unless_hidden)
    except OSError as error:
        raise InvalidDataset(f"The folder {str(folder)!r} cannot be packed: {error}", "unreadable_file") from None
    return staged


def _from_pair(features: Any, target: Any, scratch: Path) -> Staged:
    """Stage features with their target. Rows are paired by position, whatever a frame's index."""
    values = _array_of(_TARGET, target)
    table = _table_of(features) if _is_frame(features) else None
    columns = features if isinstance(features, Mapping) else {_FEATURES: features}
    if _TARGET in (columns if table is None else table.column_names):
        raise InvalidDataset(f"The features already have a column {_TARGET!r}. Leave it out, or pass them alone.")
    if table is None:
        return _from_arrays({**columns, _TARGET: values}, scratch)
    if values.shape[:1] != (len(table),):
        raise InvalidDataset(f"The features have {len(table):,} rows, but the target has the shape {values.shape}.")
    return _from_table(table.append_column(_TARGET, _cells_of(values)), scratch)


def _table_of(frame: Any) -> "pa.Table":
    import pyarrow as pa

    try:
        # An index would become a column, and so a feature.
        return pa.Table.from_pandas(frame, preserve_index=False) if _is_pandas(frame) else pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InvalidDataset(f"The data frame cannot be read: {'; '.join(map(str, error.args))[:400]}") from None


def _cells_of(values: "NDArray[Any]") -> "pa.Array":
    import pyarrow as pa

    cells = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        cells = pa.FixedSizeListArray.from_arrays(cells, size)
    return cells


def _from_table(table: "pa.Table", scratch: Path) -> Staged:
    import pyarrow as pa
    import pyarrow.parquet as pq

    staged = new_file("data.parquet", scratch)
    try:
        pq.write_table(table, staged.path)
    except pa.ArrowException as error:
        raise InvalidDataset(f"The data frame cannot be saved as Parquet: {first_line(error)}") from None
    return staged


def _from_arrays(columns: Mapping[Any, Any], scratch: Path) -> Staged:
    import numpy as np

    staged = new_file("data.npz", scratch)
    with zipfile.ZipFile(staged.path, "w") as archive:  # np.savez takes some names for its own arguments
        for name, values in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _array_of(name, values), allow_pickle=False)
    return staged


def _array_of(name: str, values: Any) -> "NDArray[Any]":
    import numpy as np

    if hasattr(type(values), "toarray"):
        raise InvalidDataset(f"The column {name!r} is a sparse matrix. Make it dense with `.toarray()`.")
    if np.ma.is_masked(values):  # np.asarray would bring the hidden values back
        values = values.tolist()
    try:
        array = np.asarray(values)
        if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
            array = np.asarray(values, object)  # or a NaN among texts would become the text "nan"
        if array.dtype.kind in "OT":  # objects, or strings of variable width
            return _typed(array)
        return array
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidDataset(f"The column {name!r} is no array of numbers or texts: {first_line(error)}") from None


def _typed(objects: "NDArray[Any]") -> "NDArray[Any]":
    """Convert an array of Python objects to numbers or strings.

    A missing number becomes NaN. A missing string is refused, since an array of strings cannot mark one.
    """
    import numpy as np

    cells = [None if _is_missing(cell) else cell for cell in objects.flat]
    present = [cell for cell in cells if cell is not None]
    if present and all(isinstance(cell, str) for cell in present):
        if None in cells:
            raise ValueError(
                f"value {cells.index(None) + 1:,} is missing. Only a data frame may have gaps in its texts."
            )
        return np.array(cells, str).reshape(objects.shape)
    if all(isinstance(cell, Real | np.bool_) for cell in present):
        return np.array([np.nan if cell is None else cell for cell in cells]).reshape(objects.shape)
    if objects.ndim == 1 and all(isinstance(cell, np.ndarray | list | tuple) for cell in cells):
        return np.stack([np.asarray(cell) for cell in cells])
    raise TypeError(f"it holds {' and '.join(sorted({type(cell).__name__ for cell in present}))}.")


def _is_missing(cell: object) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or (isinstance(cell, Real) and cell != cell)
