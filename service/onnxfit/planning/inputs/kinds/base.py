"""What every kind of column provides.

A kind turns stored columns into ones that give arrays. Those are `LazyColumn`s: `take` decodes and pads the rows of a
batch, and `varied` augments them for an epoch. Nothing after this step knows one kind from another.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np
from pydantic import TypeAdapter

from onnxfit.data.binding import columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import FileColumn, LazyColumn
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import PREPROCESS_KEY, inputs_of
from onnxfit.planning.inputs.roles import ColumnRoles
from onnxfit.schemas.descriptions import Notice, TensorInfo
from onnxfit.spec import JobSpec, Preprocess

Settings = TypeVar("Settings", bound=Preprocess)
UNITS = "rows::units"  # a column that a kind may make. Rows with the same number in it are one piece of evidence.


@dataclass(frozen=True)
class Preparation:
    """What preparing a dataset needs: the job's spec, its model, and its files."""

    spec: JobSpec
    dataset_id: str  # the job's own, or its validation dataset
    model: OnnxFile
    files: Mapping[str, Path]
    scratch: Path
    training: ColumnDataset | None = None  # for a validation dataset, the job's own as it was prepared
    request: JobSpec | None = None  # the spec before the kinds recognised their columns


@dataclass(frozen=True)
class Prepared:
    """A dataset on its way to a model. Each kind takes one, and gives the next."""

    spec: JobSpec  # with what the kinds have recognised filled in
    dataset: ColumnDataset
    roles: ColumnRoles
    preprocess: Mapping[str, Preprocess]  # what was done to each column, with every choice made
    warnings: tuple[Notice, ...] = ()


class ColumnKind(ABC):
    """A kind of column, such as text or images, that must be turned into arrays before a model can take it."""

    def recognise(self, job: Preparation, dataset: ColumnDataset) -> JobSpec:
        """Return the job's spec with what its columns of this kind imply, such as the target or the loss."""
        return job.spec

    def columns_to_make(self, model: OnnxFile) -> list[str]:
        """The new columns that `prepare` may add for this model, so that a spec can name them."""
        return []

    def text_columns(self, spec: JobSpec) -> list[str]:
        """The columns that it reads as text, even if their cells look like numbers."""
        return []

    @abstractmethod
    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        """Prepare the columns of this kind that the job uses. Raises `InvalidSpec` if they do not suit the model."""


class FileKind(ColumnKind, Generic[Settings]):
    """A kind of file, stored as a `FileColumn`. Each such column is decoded by itself, as an input or a target."""

    name: ClassVar[str]  # of the stored column's kind, and of its entry in `preprocess`
    default_settings: Settings

    @abstractmethod
    def as_input(
        self, column: str, files: FileColumn, settings: Settings, info: TensorInfo, data: Prepared, job: Preparation
    ) -> tuple[LazyColumn, Settings]:
        """The column as the input `info` takes it, and the settings with every choice made."""

    def as_target(
        self, column: str, files: FileColumn, settings: Settings, job: Preparation
    ) -> tuple[LazyColumn, Settings]:
        """The column as a loss takes it, and the settings with every choice made."""
        raise self._unbound(column, job)

    def could_take(self, info: TensorInfo) -> bool:
        """Whether an input that nothing else feeds looks made for such files."""
        return False

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        """Decode each column of this kind as an input or a target. A column that nothing uses stays as it is."""
        asked = self._asked(data, job.spec)
        if both := data.roles.ignored.intersection(asked):
            raise InvalidSpec(f"The column {listed(both)} is in both `preprocess` and `ignore`.")
        if not (stored := self._stored(data)):
            return data

        inputs_fed = self._inputs_fed(data, list(stored))
        columns, preprocess = dict(data.dataset.columns), dict(data.preprocess)
        for name, files in stored.items():
            settings = asked.get(name, self.default_settings)
            if name in inputs_fed:
                columns[name], preprocess[name] = self.as_input(name, files, settings, inputs_fed[name], data, job)
            elif name in data.roles.reserved:
                columns[name], preprocess[name] = self.as_target(name, files, settings, job)
            elif name in asked:
                raise self._unbound(name, job)
        return replace(data, dataset=ColumnDataset(columns), preprocess=preprocess)

    def _stored(self, data: Prepared) -> dict[str, FileColumn]:
        """The columns of this kind that are neither decoded yet nor ignored."""
        return {
            name: column
            for name, column in data.dataset.columns.items()
            if isinstance(column, FileColumn) and column.kind == self.name and name not in data.roles.ignored
        }

    def _asked(self, data: Prepared, spec: JobSpec) -> dict[str, Settings]:
        """The spec's entries of this kind, by column. One called `*` is for all that have none of their own."""
        asked: dict[str, Settings] = {}
        for_all: dict[str, Settings] = {}
        for key, settings in spec.preprocess.items():
            if not isinstance(settings, type(self.default_settings)):
                continue
            if key == "*" and key not in data.dataset.columns:
                if not (for_all := dict.fromkeys(self._stored(data), settings)):
                    detail = f"`preprocess` has settings for {self.name} files, but the job's dataset has none."
                    advice = "A table of file names must be uploaded in one folder or archive with its files."
                    raise InvalidSpec(f"{detail} Arrays go to the model as they are. {advice}", "type_mismatch")
                continue
            name = find_column(data.dataset, key, "preprocess")
            column = data.dataset.columns[name]
            if not isinstance(column, FileColumn) or column.kind != self.name:
                raise InvalidSpec(
                    f"`preprocess` takes the column {name!r} for {self.name}s, but it holds no {self.name} files. "
                    "Arrays go to the model as they are. For files, upload a zip or a tar.",
                    "type_mismatch",
                )
            if name in asked:
                raise InvalidSpec(f"`preprocess` has two entries for the column {name!r}.")
            asked[name] = settings
        return for_all | asked

    def _inputs_fed(self, data: Prepared, names: list[str]) -> dict[str, TensorInfo]:
        """The input that each of these columns feeds."""
        dataset, inputs = data.dataset, inputs_of(data.roles.model)
        # Undecoded, a column has one value for each row, and would pass for one feature among many.
        stand_ins = dict.fromkeys(names, np.broadcast_to(0, (dataset.rows, 1, 1, 1)))
        sources = data.roles.sources(ColumnDataset(dataset.columns | stand_ins), [info.name for info in inputs])
        inputs_fed = {name: info for info in reversed(inputs) for name in columns_of(sources.get(info.name))}
        # With inputs that the loss does not need, binding settles only later which one is left for the files.
        left = [info for info in inputs if info.name not in sources and self.could_take(info)]
        if len(left) == len(names) == 1 and names[0] not in data.roles.reserved:
            inputs_fed.setdefault(names[0], left[0])
        return inputs_fed

    def _unbound(self, column: str, job: Preparation) -> InvalidSpec:
        return InvalidSpec(
            f"Column {column!r} holds {self.name} files, which can only be an input, but it feeds none. Bind it in "
            f"`inputs` to one of {listed(job.model.program.graph.inputs)}.",
            "unbound_input",
        )


def recorded_preprocess(model: OnnxFile) -> dict[str, Preprocess]:
    """What the model was last trained with, by column."""
    try:
        return TypeAdapter(dict[str, Preprocess]).validate_python(json.loads(model.metadata.get(PREPROCESS_KEY, "{}")))
    except (ValueError, RecursionError):
        return {}
