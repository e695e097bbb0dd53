"""Class lists in the forms that exporters leave in a model's metadata."""

import json

import pytest

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.outputs.class_lists import classes_of
from tests import models

NAMES = ["AC/DC", "\N{GRINNING FACE}"]


@pytest.mark.parametrize(
    ("key", "text", "classes"),
    [
        ("labels", json.dumps(NAMES).replace("/", "\\/"), NAMES),  # Python reads both of JSON's escapes otherwise
        ("id2label", json.dumps({"10": NAMES[1], "9": NAMES[0]}), NAMES),
        ("names", repr(dict(enumerate(NAMES))), NAMES),
        ("names", json.dumps({"first": "a", "second": "b"}), None),
        ("names", "two names", None),
    ],
)
def test_classes_are_read_as_they_were_written(tmp_path, key, text, classes):
    proto = models.mlp((10, 2))
    proto.metadata_props.add(key=key, value=text)

    assert classes_of(OnnxFile(proto, tmp_path), "output") == classes
