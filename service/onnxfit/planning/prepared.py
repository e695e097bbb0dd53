"""A dataset on its way to a model."""

import json
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from onnxfit.data.columns import Dataset
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import PREPROCESS_KEY
from onnxfit.records import Notice
from onnxfit.spec import JobSpec, Preprocess


@dataclass(frozen=True)
class Prepared:
    spec: JobSpec  # with `preprocess` filled in, as far as it has got
    dataset: Dataset
    warnings: tuple[Notice, ...] = ()


def recorded_preprocess(model: OnnxFile) -> dict[str, Preprocess]:
    """What the model was last trained with, by column."""
    try:
        return TypeAdapter(dict[str, Preprocess]).validate_python(json.loads(model.metadata.get(PREPROCESS_KEY, "{}")))
    except (ValueError, ValidationError, RecursionError):
        return {}
