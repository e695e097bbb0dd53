"""What a retrained forecaster's file records about its windows, for its users and for the next job."""

from pydantic import BaseModel, ValidationError

from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.graph.files import OnnxFile
from onnxfit.spec import Columns, Constant, JobSpec, Window

WINDOW_KEY = "onnxfit.window"
_OF_THE_MODEL = ("length", "horizon", "future", "newest_first", "by_column")  # the fields that hold for any table


class _Record(BaseModel):
    window: Window
    inputs: dict[str, Columns | Constant]
    target: Columns | None


def record_of(spec: JobSpec) -> dict[str, object]:
    """The entry of the metadata for a job with windows."""
    assert spec.window
    return _Record(window=spec.window, inputs=spec.inputs, target=spec.target).model_dump(mode="json")


def with_recorded_window(spec: JobSpec, model: OnnxFile, table: ColumnDataset) -> JobSpec:
    """Fill in what the spec leaves open as the model was last trained, if the table has the columns for that."""
    try:
        record = _Record.model_validate_json(model.metadata.get(WINDOW_KEY, ""))
    except ValidationError:
        return spec

    def are_present(columns: Columns | Constant | None) -> bool:
        found = [column_like(table, name) for name in columns_of(columns)]
        return all(name is not None and table.columns[name].ndim == 1 for name in found)

    target = spec.target or record.target
    is_the_same_job = are_present(target) and columns_of(target) == columns_of(record.target)
    if not spec.window and not (is_the_same_job and all(map(are_present, record.inputs.values())) and not spec.inputs):
        return spec
    earlier = record.window
    if spec.window:
        fields = [field for field in _OF_THE_MODEL if getattr(spec.window, field) is None]
    else:
        placing = [field for field in ("order_by", "series") if are_present(getattr(earlier, field))]
        fields = [*_OF_THE_MODEL, *placing, "max_gap"]
    window = (spec.window or Window()).model_copy(update={field: getattr(earlier, field) for field in fields})
    choices: dict[str, object] = {"window": window}
    if is_the_same_job:
        choices |= {"target": target, "inputs": spec.inputs or record.inputs}
    return spec.model_copy(update=choices)
