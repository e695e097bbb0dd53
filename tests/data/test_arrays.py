import io

import numpy as np
import pytest
import torch
from safetensors.torch import save

from onnxfit.data.columns import open_dataset
from onnxfit.errors import InvalidDataset, InvalidSpec
from onnxfit.schemas.tasks import ReadDataset
from tests import models
from tests.service import refusal


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def columns(bench, content, name="upload"):
    (path := bench.scratch() / "upload").write_bytes(content)
    return open_dataset(ReadDataset(path, name, scratch=bench.scratch()).run().path).columns


def test_a_plain_array_is_a_column_called_like_its_file(bench):
    values = np.asfortranarray(np.arange(12.0).reshape(4, 3))

    np.testing.assert_equal(columns(bench, npy(values), "C:\\data\\readings.npy"), {"readings": values})


def test_a_structured_array_gives_a_column_for_each_field(bench):
    table = np.array([([1, 2], b"a"), ([3, 4], b"bc")], [("X", ">f4", 2), ("label", "S2")])

    np.testing.assert_equal(columns(bench, npy(table)), {"X": [[1, 2], [3, 4]], "label": ["a", "bc"]})


def test_each_tensor_of_a_safetensors_file_is_a_column(bench):
    tensors = {
        "a": torch.arange(6).reshape(3, 2),
        "b": torch.tensor([1.5, 2, -3]).bfloat16(),
        "c": torch.ones(3).bool(),
    }

    found = columns(bench, save(tensors, {"note": "text"}))
    np.testing.assert_equal(found, {name: each.tolist() for name, each in tensors.items()})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy(np.array([{}], object)), "pickle"),
        (npy(np.ones(100))[:200], "damaged"),
        (save({"a": torch.ones(100)})[:200], "cut short"),
        (save({"a": torch.ones(3), "b": torch.ones(4)}), "rows"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(bench, content, cause):
    with pytest.raises(InvalidDataset, match=cause):
        columns(bench, content)


def test_parts_of_one_array_are_the_inputs_and_the_target(bench):
    model, data = models.mlp(), models.regression()
    whole = {"data": np.hstack([data["X"], data["target"]])}
    job = bench.train(model, whole, inputs={"X": "data[:-1]"}, target="data[-1]", epochs=2)

    apart = bench.train(model, data, epochs=2)
    assert job.result.improved
    np.testing.assert_equal(models.initializers(job.model), models.initializers(apart.model))
    with pytest.raises(InvalidSpec, match=r"'data\[11\]' picks nothing"):
        bench.check(model, whole, inputs={"X": "data[:-1]"}, target="data[11]")


def test_a_preview_shows_the_first_rows_and_each_column_s_range(service):
    data = {
        "size": np.array([1.5, np.nan, -2, 7]),
        "kind": np.array(["b", "a", "b", "a"]),
        "wide": np.ones((4, 9, 9), int),
    }
    dataset = service.upload_dataset(data)["id"]
    shown = service.get(f"/v1/datasets/{dataset}/preview", rows=2)

    assert shown["rows"] == [
        {"size": 1.5, "kind": "b", "wide": [1] * 64},
        {"size": None, "kind": "a", "wide": [1] * 64},
    ]
    size, kind, _ = shown["columns"]
    assert (size["min"], size["max"], size["missing"], kind["distinct"]) == (-2, 7, 1, ["a", "b"])
    assert refusal(service.http.get("/v1/datasets/data_none/preview"), 404)["code"] == "not_found"
