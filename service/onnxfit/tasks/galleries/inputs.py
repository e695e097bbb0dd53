"""Shows a dataset's images as a model gets them. They come from the very columns that training reads."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxfit.data.columns import open_dataset
from onnxfit.data.lazy import files_behind, row_number
from onnxfit.errors import InvalidInput, InvalidSpec
from onnxfit.graph.configs import read_configs
from onnxfit.graph.files import StoredModel
from onnxfit.planning.inputs.kinds.base import Preparation, Prepared
from onnxfit.planning.inputs.prepare import prepare
from onnxfit.schemas.tasks import ShowInputs
from onnxfit.spec import Image, Preprocess
from onnxfit.tasks.galleries.dataset import StoredImages
from onnxfit.tasks.galleries.pages import input_as_image, rows_on, true_boxes, write_page


@ShowInputs.implementation
def show_inputs(task: ShowInputs) -> Path:
    stored = StoredImages(open_dataset(task.files[task.spec.dataset_id]))
    data = _prepared(task, stored)
    name, settings = first_images(data.preprocess)
    dataset = data.dataset.varied(task.spec.seed, 1) if task.augmented else data.dataset
    images = dataset.columns[name]
    # Rows that lack a value are gone, so a row's place here may differ from its place in the stored dataset.
    places = {row_number(images, place) - 1: place for place in range(dataset.rows)}
    rows = np.intersect1d(stored.rows_of(task.part), list(places))

    legend, items = stored.legend(), []
    for row in rows_on(task.page, rows).tolist():
        item, size = stored.item_of(row, input_as_image(images[places[row]], settings))
        item.truth.label = stored.label_of(row)
        for column in dataset.columns.values():
            files = files_behind(column)
            if files and files.kind == "boxes":
                item.truth.boxes = true_boxes(column[places[row]], files.facts["classes"], legend)
            elif files and files.kind == "mask":
                item.truth.mask = legend.overlay(column[places[row]], files.facts["classes"], size)
        items.append(item)
    return write_page(task.page, len(rows), items, legend, [], task.scratch)


def first_images(preprocess: Mapping[str, Preprocess]) -> tuple[str, Image]:
    """Find the first column of images that the model gets, with its settings. Raises `InvalidInput` without one."""
    for name, settings in preprocess.items():
        if isinstance(settings, Image):
            return name, settings
    raise InvalidInput("No image files feed this model, so there are none to show.", "no_images")


def _prepared(task: ShowInputs, stored: StoredImages) -> Prepared:
    """Prepare the dataset as the job would, but refuse it for nothing that the pictures do not depend on."""
    spec = task.spec.model_copy(update={"missing": "drop"})
    model = StoredModel(task.files[spec.model_id], configs=read_configs(task.files)).open()
    job = Preparation(spec, spec.dataset_id, model, task.files, task.scratch)
    try:
        return prepare(job)
    except InvalidSpec as refusal:
        if refusal.code != "preprocess_needed":
            raise
    given = spec.preprocess.get(stored.column, Image(kind="image"))
    preprocess = spec.preprocess | {stored.column: given.model_copy(update={"scale": 1.0})}  # any is undone again
    return prepare(replace(job, spec=spec.model_copy(update={"preprocess": preprocess})))
