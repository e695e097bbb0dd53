"""Binds a dataset's columns to a model's inputs."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from onnxfit.data.casts import check_cast, numpy_dtype
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ColumnFeed, ConstantFeed, PositionFeed, RowFeed
from onnxfit.data.lazy import LazyColumn
from onnxfit.data.token_mask import find_token_mask
from onnxfit.errors import InvalidSpec, listed
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Constant
from onnxfit.transformer_names import INPUT_IDS, POSITION_IDS, USE_CACHE_BRANCH, is_cache_input

Source = str | list[str] | Constant
Shape = Sequence[int | str | None]
_BATCH_NAME = re.compile(r"N|[bB]|.*[bB]atch.*")
_FEEDABLE = re.compile(r"str|bool|u?int(8|16|32|64)|b?float16|float(32|64)")


def find_column(dataset: ColumnDataset, name: str, field: str) -> str:
    """Find the column that a spec's `field` means by `name`, or refuse the spec."""
    if column := column_like(dataset, name):
        return column
    raise InvalidSpec(
        f"`{field}` names the column {name!r}, which the dataset lacks. It has {listed(dataset.columns, 30)}.",
        "unknown_column",
    )


def column_like(dataset: ColumnDataset, name: str) -> str | None:
    """The column called `name`, or the only one that differs from it just in letter case or surrounding spaces."""
    if name in dataset.columns:
        return name
    alike = [column for column in dataset.columns if column.strip().casefold() == name.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def choose_sources(
    inputs: list[TensorInfo],
    needed: list[str],
    given: Mapping[str, Source],
    recorded: Mapping[str, list[str]],
    dataset: ColumnDataset,
    targets: Collection[str],
    ignored: Collection[str],
) -> dict[str, Source]:
    """Choose the columns or the constant that feed each `needed` input. An input that nothing fits is left out.

    The spec's `given` sources come first, then the columns `recorded` when the model was last trained, then a column
    with the input's name. A single input that is still open takes all remaining columns. `targets`, which include row
    weights and the like, feed an input only by its name.
    """
    sources = expand_patterns([each.name for each in inputs], given)
    for name, source in sources.items():
        if not isinstance(source, Constant):
            sources[name] = _one_or_list([find_column(dataset, each, "inputs") for each in columns_of(source)])
            if both := set(ignored).intersection(columns_of(sources[name])):
                raise InvalidSpec(f"The column {listed(both)} is in both `inputs` and `ignore`.")
    usable = ColumnDataset({name: values for name, values in dataset.columns.items() if name not in ignored})
    open_inputs = [each for each in inputs if each.name in needed and each.name not in sources]
    for info in open_inputs:
        if columns := _by_name(info.name, [str(each) for each in recorded.get(info.name, ())], usable, targets):
            sources[info.name] = columns
    # A table may happen to have a column called like the input, as one of many.
    if len(needed) == 1 and len(open_inputs) == 1 and needed[0] not in recorded:
        shape = open_inputs[0].shape
        named = columns_of(sources.get(needed[0]))
        if shape and named and usable.columns[named[0]].ndim == 1 and not _fit((), shape, None):
            del sources[needed[0]]
    unbound = [name for name in needed if name not in sources and not _is_automatic(name)]
    used = {column for source in sources.values() for column in columns_of(source)}
    rest = [column for column in usable.columns if column not in used and column not in targets]
    if len(unbound) == 1 and rest and used <= set(targets):
        sources[unbound[0]] = _one_or_list(rest)
    return sources


def _by_name(name: str, recorded: list[str], dataset: ColumnDataset, targets: Collection[str]) -> Source | None:
    """Find the columns that fed this input when the model was last trained, or else the one with its name."""
    matches = {old_name: column_like(dataset, old_name) for old_name in recorded}
    if len(recorded) > 1:
        matches = {old_name: None if column in targets else column for old_name, column in matches.items()}
    present = [column for column in matches.values() if column]
    if recorded and len(present) == len(matches):
        return _one_or_list([matches[old_name] or old_name for old_name in recorded])
    if present and name not in dataset.columns:
        lacking = [old_name for old_name, column in matches.items() if not column]
        raise InvalidSpec(
            f"The model was last trained with the columns {listed(recorded, 30)} as its input {name!r}, but the "
            f"dataset lacks {listed(lacking)}, or the spec makes it a target or ignores it. Say in `inputs` which "
            "columns to use.",
            "unknown_column",
        )
    return column_like(dataset, name)


def _one_or_list(columns: list[str]) -> str | list[str]:
    return columns[0] if len(columns) == 1 else columns


def bind(
    inputs: list[TensorInfo],
    sources: Mapping[str, Source],
    dataset: ColumnDataset,
    imputed: Collection[str] = (),
    sequence_first: Collection[str] = (),
) -> Binding:
    """Build a feed for each input from its source, and check that the columns fit the input's shape and type.

    Inputs with no source are left out, except for a decoder's cache, its switch and its positions. `imputed` inputs
    may take NaN. `sequence_first` inputs have their rows along axis 1.
    """
    fed: dict[str, ColumnFeed] = {}
    axes: dict[str, int | None] = {}
    batch_dims = []
    for info in inputs:
        if info.name in sources and not _FEEDABLE.fullmatch(info.dtype):
            raise InvalidSpec(f"The input {info.name!r} has the type {info.dtype}, which no column can feed.")
        if columns := columns_of(sources.get(info.name)):
            declared_axis = 1 if info.name in sequence_first else named_batch_axis(info.shape or [])
            fed[info.name], axis = _column_feed(info, columns, dataset, info.name in imputed, declared_axis)
            if axis != 0:
                axes[info.name] = axis
            if info.shape and axis is not None:
                batch_dims.append(info.shape[axis])
    fixed = {size for size in batch_dims if isinstance(size, int)}
    if None in axes.values() or (axes and not fixed):
        fixed.add(1)
    if len(fixed) > 1:
        raise InvalidSpec(
            f"The inputs {listed(fed)} do not agree on a batch size: {sorted(fixed)}. Give those that have no rows "
            'as constants in `inputs`, such as {"value": 0}.',
            "shape_mismatch",
        )
    batch_names = {size for size in batch_dims if isinstance(size, str)}
    mask = find_token_mask(fed, dataset)
    known_mask = None if mask and mask.is_guessed else mask
    tokens = known_mask.feed if known_mask else fed.get(INPUT_IDS)  # either one gives the positions their shape
    rows: dict[str, RowFeed] = dict(fed)
    constants = {}
    for info in inputs:
        source = sources.get(info.name)
        if isinstance(source, Constant):
            constants[info.name] = _constant_feed(info, source, batch_names)
        elif source is None and is_cache_input(info.name) and (empty := _empty_cache(info, batch_names)):
            constants[info.name] = empty
        elif source is None and info.name == USE_CACHE_BRANCH and info.dtype == "bool":
            constants[info.name] = _constant_feed(info, Constant(value=False), batch_names)
        elif source is None and info.name == POSITION_IDS and tokens:
            rows[info.name] = PositionFeed(tokens, known_mask, numpy_dtype(info.dtype))
    return Binding(rows, constants, axes, min(fixed, default=None), mask)


def _is_automatic(name: str) -> bool:
    return name in (POSITION_IDS, USE_CACHE_BRANCH) or is_cache_input(name)


def columns_of(source: Source | None) -> list[str]:
    """The columns that a source names. A constant has none."""
    if isinstance(source, str):
        return [source]
    if isinstance(source, list):
        return source
    return []


def expand_patterns(names: list[str], given: Mapping[str, Source]) -> dict[str, Source]:
    """Give each input its source. An exact name wins over a pattern such as `past.*`, and an earlier pattern over a
    later.
    """
    sources = {name: given[name] for name in names if name in given}
    for pattern, source in given.items():
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise InvalidSpec(
                f"`inputs` names {pattern!r}, but the model's inputs are {listed(names)}.", "unknown_input"
            )
        sources = dict.fromkeys(matches, source) | sources
    return sources


def _column_feed(
    info: TensorInfo, columns: list[str], dataset: ColumnDataset, imputed: bool, row_axis: int | None
) -> tuple[ColumnFeed, int | None]:
    """Build the feed for one input. Returns it with the input's batch axis, or None if the input has none."""
    given = dataset.row_shape(columns)
    fitted: tuple[tuple[int, ...], int | None] | None = given, 0
    first = dataset.columns[columns[0]]
    if isinstance(first, LazyColumn) and first.has_no_row_axis:
        fitted = given, None
    elif info.shape is not None:
        fitted = _fit(given, info.shape, row_axis)
    if fitted is None:
        what = f"column {columns[0]!r} has" if len(columns) == 1 else f"columns {listed(columns, 30)} together have"
        raise InvalidSpec(
            f"The input {info.name!r} has the shape {info.shape}, batch included, but {what} rows of shape "
            f"{list(given)}. Choose its columns with `inputs`, or leave some out with `ignore`.",
            "shape_mismatch",
        )
    dtype = numpy_dtype(info.dtype)
    for name in columns:
        check_cast(name, dataset.columns[name], dtype, f"the input {info.name!r}", imputed and dtype.kind == "f")
    row_shape, axis = fitted
    return ColumnFeed(tuple(columns), dtype, row_shape), axis


def named_batch_axis(declared: Shape) -> int | None:
    """The axis that a shape calls its batch, if any."""
    return next((axis for axis, size in enumerate(declared) if _BATCH_NAME.fullmatch(str(size))), None)


def _fit(row: tuple[int, ...], declared: Shape, row_axis: int | None) -> tuple[tuple[int, ...], int | None] | None:
    """Fit a row to an input's declared shape. Returns the row's new shape and the batch axis, or None if it cannot fit.

    `row_axis` is the batch axis, if the model shows it. The axis returned is None for an input that takes a single row.
    """
    axis = row_axis or 0
    if declared and (shape := reshaped(row, [*declared[:axis], *declared[axis + 1 :]])) is not None:
        return shape, axis
    if not all(isinstance(size, int) for size in declared):
        return None
    may_be_time_first = len(declared) > 1 and (declared[1] == 1 or (len(declared) == 3 and declared[0] != 1))
    if may_be_time_first and _agrees(row, [declared[0], *declared[2:]]):
        return row, 1
    if _agrees(row, declared):
        return row, None
    return None


def _agrees(row: Sequence[int], declared: Shape) -> bool:
    if len(row) != len(declared):
        return False
    return all(size == wanted or not isinstance(wanted, int) for size, wanted in zip(row, declared, strict=True))


def reshaped(row: tuple[int, ...], declared: Shape) -> tuple[int, ...] | None:
    """The shape that makes a row fit `declared`, or None if there is no safe one.

    Axes of size 1 may come and go, and a row may be flattened or unflattened. Anything else could mix up axes.
    """
    if _agrees(row, declared):
        return row
    have = [size for size in row if size != 1]
    want = [size for size in declared if size != 1]
    if _agrees(have, want):
        sizes = iter(have)
        return tuple(1 if size == 1 else next(sizes) for size in declared)
    if not have and not any(isinstance(size, int) for size in want):
        return (1,) * len(declared)
    known = tuple(size for size in declared if isinstance(size, int))
    if len(known) == len(declared) and math.prod(known) == math.prod(row) and 1 in (len(have), len(want)):
        return known
    return None


def _constant_feed(info: TensorInfo, constant: Constant, batch_names: set[str]) -> ConstantFeed:
    """Build the feed for a constant in the spec, which is broadcast to the input's shape."""
    dtype = numpy_dtype(info.dtype)
    subject = f"The constant for the input {info.name!r}"
    try:
        given = np.array(constant.value)
        value = given.astype(dtype)
        if given.dtype.kind not in ("U" if dtype.kind == "O" else "biuf"):
            fits = False
        elif dtype.kind in "fV":  # to NumPy, bfloat16 is of the kind V
            fits = bool(np.isfinite(value).all())
        else:
            fits = bool((value == given).all())
    except (ValueError, TypeError, OverflowError):
        fits = False
    if not fits:
        raise InvalidSpec(f"{subject} does not fit its type, {info.dtype}.", "type_mismatch")
    if info.shape is None:
        return ConstantFeed(value, value.shape)
    own = (None,) * (len(info.shape) - value.ndim) + value.shape
    shape = [size if isinstance(size, int) else own_size for size, own_size in zip(info.shape, own, strict=False)]
    for axis, size in enumerate(info.shape):
        if size in batch_names and shape[axis] == 1:
            shape[axis] = None
    free = [size for size, fixed in zip(info.shape, shape, strict=True) if fixed is None and size not in batch_names]
    matches = all(own_size in (None, 1, size) for size, own_size in zip(shape, own, strict=False))
    if value.ndim > len(shape) or not matches or (free and shape.count(None) > 1):
        raise InvalidSpec(
            f"{subject} has the shape {list(value.shape)}, which does not settle the input's shape, {info.shape}. "
            "Give it as nested lists.",
            "shape_mismatch",
        )
    return ConstantFeed(value, tuple(shape))


def _empty_cache(info: TensorInfo, batch_names: set[str]) -> ConstantFeed | None:
    """Build a key-value cache of no tokens: any free axis that is not the batch has size 0."""
    declared = info.shape or []
    free = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
    if not free or not _FEEDABLE.fullmatch(info.dtype):
        return None
    batch = next((axis for axis in free if declared[axis] in batch_names), None)
    if batch is None and len(free) > 1:
        batch = free[0]
    shape: list[int | None] = [size if isinstance(size, int) else 0 for size in declared]
    if batch is not None:
        shape[batch] = None
    return ConstantFeed(np.zeros((), numpy_dtype(info.dtype)), tuple(shape))
