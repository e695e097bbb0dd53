"""Each way to hold a model or data arrives as it was."""

import io
import os

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from scipy import sparse

import onnxfit
from tests import models

TABLE = {"size": [1.5, None, 3.0], "kind": ["a", "b", "a"]}
TABLE_ROWS = [{"size": 1.5, "kind": "a"}, {"size": None, "kind": "b"}, {"size": 3.0, "kind": "a"}]
X = np.array([[1, 2], [3, 4]], np.float32)
PAIR_ROWS = [{"X": [1, 2], "target": 5}, {"X": [3, 4], "target": 6}]


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (pd.DataFrame(TABLE, index=pd.Index([7, 3, 5], name="id")).astype({"kind": "category"}), TABLE_ROWS),
        (pa.table(TABLE), TABLE_ROWS),
        (TABLE, TABLE_ROWS),
        (b"size,kind\n1.5,a\n,b\n3,a\n", TABLE_ROWS),
        (io.BytesIO(b"size,kind\n1.5,a\n,b\n3,a\n"), TABLE_ROWS),
        (pd.DataFrame({"read": [1], 0: [2]}).rename(columns=str), [{"read": 1, "0": 2}]),
        ((X, [5, 6]), PAIR_ROWS),
        (({"X": pd.Series(list(X))}, pd.Series([5, 6], dtype="Int64")), PAIR_ROWS),
        (
            (pd.DataFrame({"y": [1, 2]}, index=[1, 0]), pd.Series(["no", "so"])),
            [{"y": 1, "target": "no"}, {"y": 2, "target": "so"}],
        ),
        ((pd.DataFrame({"a": [7, 8]}), X), [{"a": 7, "target": [1, 2]}, {"a": 8, "target": [3, 4]}]),
        ([b"size,kind\n1.5,a\n", pd.DataFrame(TABLE)[1:2], {"kind": ["a"], "size": [3]}], TABLE_ROWS),
        ((b"size,kind\n1.5,a\n", b"kind,size\nb,\na,3\n"), TABLE_ROWS),
        ([(X[:1], [5]), (X[1:], [6])], PAIR_ROWS),
        (X, [{"data": [1, 2]}, {"data": [3, 4]}]),
        ({"file": np.ma.array([1, -999], mask=[False, True])}, [{"file": 1}, {"file": None}]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_data_arrives_with_its_values(client, data, rows):
    assert client.preview(client.upload_dataset(data)).rows == rows


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ("no such.csv", "'no such.csv' cannot be read: No such file"),
        ([1, 2, 3], "not list"),
        ([X, X + 1], "not list of ndarray"),
        ([], "is empty"),
        ([b"a\n1\n", "data_0b8e5d7a41c2f963"], "stored already"),
        ({"X": [[1, 2], [3]]}, "'X' is no array"),
        ({"label": ["a", float("nan")]}, "value 2 is missing"),
        ({"label": ["a", 1]}, "int and str"),
        ((sparse.eye(2), [1, 2]), "sparse"),
        ((pd.DataFrame({"target": [1]}), [2]), "already have a column 'target'"),
        ((pd.DataFrame({"a": [1]}), [2, 3]), r"1 rows, but the target has the shape \(2,\)"),
        (pd.DataFrame({"mixed": ["a", 1]}), "mixed"),
        (io.StringIO("a\n1\n"), "binary mode"),
    ],
)
def test_data_that_cannot_be_sent_is_refused_by_its_cause(client, data, named):
    with pytest.raises(onnxfit.InvalidInput, match=named):
        client.upload_dataset(data)


def test_upload_options_say_how_to_read_a_table(client):
    dataset = client.upload_dataset(
        b"a;b\n1,234;2\n", name="prices.csv", upload_options={"decimal": "comma", "header": True}
    )

    assert (dataset.name, client.preview(dataset).rows) == ("prices.csv", [{"a": 1.234, "b": 2}])
    with pytest.raises(onnxfit.InvalidInput, match="did you mean 'decimal'"):
        client.upload_dataset(b"a\n1\n", upload_options={"decimals": "comma"})


def test_folder_of_images_is_labelled_by_its_subfolders(client, tmp_path):
    for name in ("cat/1.png", "dog/1.png", ".trash/1.png"):
        (tmp_path / name).parent.mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name)

    assert [row["label"] for row in client.preview(client.upload_dataset(tmp_path)).rows] == ["cat", "dog"]


def test_pipe_is_read_like_a_file(client):
    reading, writing = os.pipe()
    os.write(writing, b"a\n1\n2\n")
    os.close(writing)

    assert client.upload_dataset(f"/dev/fd/{reading}").rows == 2
    os.close(reading)


def test_model_is_the_same_from_a_proto_bytes_and_a_path(client, tmp_path):
    onnx.save(model := models.mlp(), path := tmp_path / 'my "näme".onnx')

    uploads = [client.upload_model(each) for each in (model, path.read_bytes(), path)]

    assert len({each.sha256 for each in uploads}) == 1
    assert client.download(uploads[0], tmp_path / "back.onnx").read_bytes() == path.read_bytes()
    with pytest.raises(onnxfit.InvalidInput, match="not dict. Export it to ONNX"):  # noqa: RUF043
        client.upload_model({})


def save_with_data_file(folder, location="weights.bin"):
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(models.mlp(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_data_file_goes_along_also_from_a_hubs_cache_of_links(client, tmp_path):
    path = save_with_data_file(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")

    for each in (path, tmp_path / "snapshot" / "model.onnx"):
        back = onnx.load(client.download(client.upload_model(each), tmp_path / "back.onnx"))
        np.testing.assert_equal(models.initializers(back), models.initializers(models.mlp()))


@pytest.mark.parametrize("way", ["../private.bin", "{outside}", "link.bin"])
def test_model_cannot_make_the_client_send_a_file_from_outside_its_folder(client, tmp_path, way):
    outside = tmp_path / "private.bin"
    path = save_with_data_file(tmp_path / "model", way.format(outside=outside))
    path.with_name("weights.bin").rename(outside)
    path.with_name("link.bin").symlink_to(outside)

    with pytest.raises(onnxfit.InvalidInput, match="Put that in the model's folder") as refusal:
        client.upload_model(path)

    assert refusal.value.code == "missing_external_data"
