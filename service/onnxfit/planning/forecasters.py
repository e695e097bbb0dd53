"""What planning does for a forecaster beside cutting its windows, which `inputs/windows/` does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from onnxfit.data.binding import columns_of
from onnxfit.data.columns import open_dataset
from onnxfit.data.feeds import ColumnFeed
from onnxfit.data.windows.columns import StepByStepFeed, WindowColumn, windows_in
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of
from onnxfit.planning.inputs.windows.ordering import as_a_field, likely_window, with_ordering
from onnxfit.planning.wiring import Wiring
from onnxfit.spec import JobSpec, Window
from onnxfit.targets.output_and_target import squeezed
from onnxfit.targets.terms import LossTerm


def on_windows(wiring: Wiring, spec: JobSpec) -> Wiring:
    """Finish the wiring of windows: name each input's columns as the table does, and lay out several targets."""
    examples = wiring.examples
    windows = windows_in(examples.dataset)
    if windows is None:
        return wiring
    columns = examples.dataset.columns.values()
    features_first = any(column.features_first for column in columns if isinstance(column, WindowColumn))
    terms = [_step_by_step(term, windows.horizon, features_first) for term in examples.terms]
    inputs = {name: spec.inputs.get(name, source) for name, source in wiring.inputs.items()}
    return replace(wiring, examples=replace(examples, terms=terms), inputs=inputs)


def _step_by_step(term: LossTerm, horizon: int, features_first: bool) -> LossTerm:
    """Put the targets of one step side by side, unless the output is [targets, horizon].

    A square output is taken to be laid out as the input is.
    """
    targets = len(columns_of(term.spec.target))
    has_targets_first = squeezed(term.row_shape or ()) == (targets, horizon) and (features_first or targets != horizon)
    if term.target is None or 1 in (targets, horizon) or has_targets_first:
        return term
    return replace(term, target=StepByStepFeed(term.target, targets, term.row_shape))


def refuse_single_steps(wiring: Wiring, spec: JobSpec, model: OnnxFile) -> None:
    """Refuse a table with times whose every row would pass for a whole sequence, of one step."""
    if spec.window or spec.state is not None:
        return
    for info in inputs_of(model):
        feed, shape = wiring.examples.binding.rows.get(info.name), info.shape or []
        has_open_steps = len(shape) == 3 and sum(not isinstance(size, int) for size in shape) == 2
        takes_one_number = isinstance(feed, ColumnFeed) and feed.row_shape == (1, 1)
        if has_open_steps and takes_one_number and with_ordering(Window(), wiring.examples.dataset).order_by:
            raise InvalidSpec(f"The input {info.name!r} would get sequences of a single step.", "shape_mismatch")


@contextmanager
def suggesting_a_window(spec: JobSpec, model: OnnxFile, dataset_file: Path) -> Iterator[None]:
    """Add the `window` to give to a refusal inside the block, if a long table was given to a model of sequences."""
    try:
        yield
    except InvalidSpec as refusal:
        if spec.window or refusal.code not in ("shape_mismatch", "unbound_input", "unknown_column", "type_mismatch"):
            raise
        table = open_dataset(dataset_file)
        inputs = [info for info in inputs_of(model) if "float" in info.dtype and info.shape]
        if not inputs or any(column.ndim > 1 or column.dtype.kind == "O" for column in table.columns.values()):
            raise
        has_steps = any(len(info.shape or ()) == 3 for info in inputs)
        # A flat input may hold steps too, if the table has far too few columns for it.
        widths = [info.shape[1] for info in inputs if info.shape and len(info.shape) == 2]
        is_wide = any(isinstance(width, int) and width >= 2 * len(table.columns) for width in widths)
        window = likely_window(table) if has_steps or is_wide else None
        if window is None and not has_steps:
            raise
        field = as_a_field(window) if window else '"window": {}, or name a column of times in its `order_by`'
        detail = f"If each row is a step in time, and the model takes several, give {field}. As it is: {refusal.detail}"
        raise InvalidSpec(detail, refusal.code) from None
