"""What the preprocessing of text and that of images share."""

import json
from dataclasses import dataclass

from pydantic import TypeAdapter

from onnxfit.data.columns import ColumnDataset
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import PREPROCESS_KEY
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec, Preprocess


@dataclass(frozen=True)
class Prepared:
    """A dataset on its way to a model. Each kind of preprocessing takes one and gives the next."""

    spec: JobSpec  # with `preprocess` filled in, as far as it has got
    dataset: ColumnDataset
    warnings: tuple[Notice, ...] = ()


def recorded_preprocess(model: OnnxFile) -> dict[str, Preprocess]:
    """What the model was last trained with, by column."""
    try:
        return TypeAdapter(dict[str, Preprocess]).validate_python(json.loads(model.metadata.get(PREPROCESS_KEY, "{}")))
    except (ValueError, RecursionError):
        return {}
