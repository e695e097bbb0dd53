"""Turns columns of boxes and of masks into arrays that move with their images."""

from dataclasses import replace

from onnxfit.data import boxes
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.images.decoded import DecodedImages
from onnxfit.data.images.placed_columns import PlacedBoxes, PlacedMasks
from onnxfit.data.lazy import FileColumn, files_behind, is_annotation
from onnxfit.errors import InvalidSpec
from onnxfit.planning.inputs.kinds.base import ColumnKind, Preparation, Prepared
from onnxfit.targets.labels import IGNORED


def annotations_in(data: Prepared) -> dict[str, FileColumn]:
    """The stored columns of boxes and of masks that the job does not ignore."""
    stored = {name: column for name, column in data.dataset.columns.items() if isinstance(column, FileColumn)}
    return {name: files for name, files in stored.items() if is_annotation(files) and name not in data.roles.ignored}


class AnnotationKind(ColumnKind):
    """Boxes and masks have no settings of their own. They follow the dataset's first column of decoded images."""

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        annotations = annotations_in(data)
        if not annotations:
            return data
        columns = dict(data.dataset.columns)
        images = next((column for column in columns.values() if isinstance(column, DecodedImages)), None)
        for name, files in annotations.items():
            if images is None and name in data.roles.reserved:
                raise InvalidSpec(
                    f"Column {name!r} marks what the dataset's images show, but no image feeds the model. Bind the "
                    "images to an input in `inputs`.",
                    "unbound_input",
                )
            if images is None:
                continue
            if files.kind == boxes.KIND:
                columns[name] = PlacedBoxes(files, images)
            else:
                columns[name] = placed = PlacedMasks(files, images, IGNORED)
                trained_on = job.training.columns.get(name) if job.training else None
                if trained_on is not None and (theirs := files_behind(trained_on)) is not None:
                    placed.take_classes_of(theirs)
        return replace(data, dataset=ColumnDataset(columns))
