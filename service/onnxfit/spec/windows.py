"""The spec of how one long table is cut into windows."""

from typing import Annotated

from pydantic import Field

from onnxfit.spec.base import Columns, Count, Section


class Window(Section):
    """Cuts a long table into [windows](series.md), which are then the job's rows. None crosses a series or a gap."""

    order_by: Columns | None = None
    """The column of dates or numbers that orders the rows, or several, such as a date and an hour. Default: the
    table's column of dates, or else the rows' own order."""
    series: Columns | None = None
    """The column that names each row's series, or several that do together. Default: the table is one series."""
    length: Count | None = None
    """How many past steps the model sees. Default: from the shape of its input."""
    horizon: Count | None = None
    """How many of the following steps it predicts. Default: from the shape of its output."""
    stride: Count = 1
    """How many steps lie between the starts of two windows."""
    max_gap: Annotated[int, Field(ge=0, le=2**53, strict=True)] = 0
    """How many steps in a row may be absent inside a window, such as a market's holidays. They are skipped, and not
    filled in."""
    future: list[str] | None = None
    """The model's inputs that take columns which are known ahead, up to the horizon's end. Default: those whose name
    or shape shows it."""
    newest_first: bool | None = None
    """Whether a flat input starts with the latest step, as columns `lag_1`, `lag_2`, … do. Default: with the oldest."""
    by_column: bool | None = None
    """Whether a flat input has all steps of one column before those of the next. Default: one step after another."""
