"""Which of a dataset's columns a spec means as inputs, and which as targets."""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxfit.data.binding import Source, choose_sources, column_like, columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.dates import date_columns
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, recorded
from onnxfit.spec import Columns, JobSpec, Loss
from onnxfit.transformer_names import is_decoder

TARGET_NAMES = ("target", "label", "class", "y", "labels", "targets")  # beside a class, `y` is a coordinate
NO_TARGET = f"No column is called {listed(TARGET_NAMES[:4])}. Say which to predict with `target`."


def ignored_columns(spec: JobSpec, dataset: ColumnDataset) -> set[str]:
    return {find_column(dataset, name, "ignore") for name in spec.ignore}


def job_target(spec: JobSpec, dataset: ColumnDataset) -> Columns | None:
    ignored = ignored_columns(spec, dataset)
    usual = (column for name in TARGET_NAMES if (column := column_like(dataset, name)) and column not in ignored)
    return _found(dataset, spec.target, "target") or next(usual, None)


def target_of(loss: Loss, spec: JobSpec, dataset: ColumnDataset) -> Columns | None:
    own = _found(dataset, loss.target, "losses.target")
    if own is None and len(spec.losses) > 1 and loss.output is not None and not spec.target:
        own = column_like(dataset, loss.output)
    return own or job_target(spec, dataset)


def columns_apart(spec: JobSpec, dataset: ColumnDataset) -> set[str]:
    """The targets, and the columns that weight or split the rows."""
    named = {"sample_weight": spec.sample_weight}
    if spec.split:
        named |= {"validation.group_by": spec.split.group_by, "validation.order_by": spec.split.order_by}
    targets = [job_target(spec, dataset), *(target_of(loss, spec, dataset) for loss in spec.losses)]
    return {
        *(column for target in targets for column in columns_of(target)),
        *(find_column(dataset, name, field) for field, name in named.items() if name is not None),
    }


def sources_of(spec: JobSpec, model: OnnxFile, dataset: ColumnDataset, needed: list[str]) -> dict[str, Source]:
    ignored = ignored_columns(spec, dataset)
    earlier, apart = recorded(model, INPUTS_KEY), columns_apart(spec, dataset).union(date_columns(dataset))
    return choose_sources(inputs_of(model), needed, spec.inputs, earlier, dataset, apart, ignored)


@contextmanager
def suspecting_the_target(spec: JobSpec, dataset: ColumnDataset, model: OnnxFile) -> Iterator[None]:
    """An unnamed target is taken for one more feature, and refused as that. So say the likelier cause first."""
    try:
        yield
    except InvalidSpec as refusal:
        needing = [loss for loss in spec.losses if loss.target_type not in ("none", "tokens")]
        if (
            spec.inputs
            or is_decoder(model.program.graph.inputs)
            or all(target_of(loss, spec, dataset) for loss in needing)
        ):
            raise
        raise InvalidSpec(f"{NO_TARGET} {refusal.detail}", refusal.code) from None


def _found(dataset: ColumnDataset, columns: Columns | None, field: str) -> Columns | None:
    found = [find_column(dataset, name, field) for name in columns_of(columns)]
    return found[0] if len(found) == 1 else found or None
