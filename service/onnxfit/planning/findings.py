"""What planning finds out by surveying and running a large model. It is kept with the job, for its attempts.

A finding that another release made, or that cannot be read, is made again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnxruntime
from pydantic import TypeAdapter, ValidationError

from onnxfit import __version__
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.quantised.rounding import rounds_activations
from onnxfit.graph.stored import Array
from onnxfit.graph.weights import survey_weights
from onnxfit.planning.inputs.kept import kept_file
from onnxfit.planning.inputs.padding import Padding, needless_padding
from onnxfit.planning.row_mixing import Mixing, outputs_that_mix_rows
from onnxfit.runtime.batches import Runner
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.unrounded_runner import UnroundedRunner
from onnxfit.schemas.job_protocol import Survey
from onnxfit.targets.probing import Probe, ProbedOutput, probe_outputs
from onnxfit.targets.terms import LossTerm

# Below both, a finding takes less time to make than to store.
_MANY_NUMBERS, _MANY_NODES = 2**22, 1000

Found = TypeVar("Found")


def is_large(model: OnnxFile) -> bool:
    """Whether findings on this model are worth keeping."""
    return model.program.size >= _MANY_NUMBERS or len(model.program.graph.nodes) >= _MANY_NODES


@dataclass(frozen=True)
class _OutputForm:
    """A `ProbedOutput` without its numbers."""

    reading: Reading
    dtype: str
    row_shape: tuple[int, ...] | None
    needs_single_rows: bool
    axes: tuple[int | None, ...]


class _Cut(NamedTuple):
    """A `Padding` without its mask."""

    mask_place: int
    by_token: tuple[int, ...]
    cost_of_a_call: float | None


@dataclass(frozen=True)
class Findings:
    """A job's findings on how its model behaves on one of its datasets."""

    model: OnnxFile
    dataset_id: str
    files: Mapping[str, Path]
    scratch: Path

    def recall(self, question: list[object], kind: Any, find: Callable[[], Found]) -> Found:
        """Return the kept answer to `question`, or else find it, and keep it as JSON. `kind` is its type."""
        if not is_large(self.model):
            return find()
        form: TypeAdapter[Found] = TypeAdapter(kind)

        def write(path: Path) -> None:
            path.write_bytes(form.dump_json(find()))

        key = ["finding", __version__, onnxruntime.__version__, self.dataset_id, question]
        content = kept_file(key, self.files, self.scratch, write).read_bytes()
        try:
            return form.validate_json(content)
        except ValidationError:
            return find()

    def survey(self, stored: Survey | None) -> dict[str, str]:
        """Return what `survey_weights` does. `stored` is the survey that was stored with the model, if any."""

        def find() -> dict[str, str]:
            if stored and stored.release == __version__:
                return stored.constants
            return survey_weights(self.model.program)

        return self.recall(["survey"], dict[str, str], find)

    def outputs(self, names: list[str], binding: Binding, dataset: ColumnDataset) -> list[ProbedOutput]:
        """Return what `probe_outputs` does. With their forms kept, the model runs only if a sample is asked for."""
        probed: list[ProbedOutput] = []

        def find() -> list[_OutputForm]:
            probed.extend(probe_outputs(self.model, names, binding, dataset))
            return [
                _OutputForm(each.reading, each.dtype.name, each.row_shape, each.needs_single_rows, each.axes)
                for each in probed
            ]

        def sample(place: int) -> Array:
            if not probed:
                find()
            return probed[place].sample()

        forms = self.recall(["outputs", names, binding.columns()], list[_OutputForm], find)
        if probed:
            return probed
        probe = Probe(self.model, [replace(form.reading, layout=None) for form in forms], binding, dataset)
        return [
            ProbedOutput(
                form.reading,
                np.dtype(form.dtype),
                form.row_shape,
                form.needs_single_rows,
                partial(sample, place),
                form.axes,
                probe,
            )
            for place, form in enumerate(forms)
        ]

    def mixing_rows(self, outputs: Sequence[ProbedOutput], binding: Binding) -> Mixing:
        """Return what `outputs_that_mix_rows` does."""
        question: list[object] = ["mixing", [output.name for output in outputs], binding.columns()]
        return self.recall(question, Mixing, partial(outputs_that_mix_rows, outputs))

    def padding(self, probe: Probe, terms: Sequence[LossTerm], binding: Binding) -> Padding | None:
        """Return what `needless_padding` does."""
        if binding.mask is None:
            return None

        def find() -> _Cut | None:
            readings = [replace(term.reading, layout=None) for term in terms]
            runner: Runner
            if rounds_activations(self.model.program):
                runner = UnroundedRunner(self.model.program, readings)
            elif all(reading.name in probe.runner.names for reading in readings):
                runner = probe.runner
            else:  # a Softmax may hide what a loss sees
                runner = reference_runner_for(self.model, readings)
            padding = needless_padding(self.model.program, runner, terms, binding, probe.dataset)
            if padding is None:
                return None
            return _Cut(padding.mask_place, padding.by_token, padding.cost_of_a_call)

        losses = [(term.spec.kind, term.spec.target, term.reading.name) for term in terms]
        cut = self.recall(["padding", losses, binding.columns()], _Cut | None, find)
        return None if cut is None else Padding(binding.mask, *cut)
