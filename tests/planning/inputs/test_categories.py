"""The model's own vocabulary says what a cell means. scikit-learn, on the right spelling, gives each expected loss."""

import json

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from onnxfit.errors import InvalidSpec
from onnxfit.schemas.tasks import ReadDataset
from onnxfit.spec.tables import TableOptions
from tests import models
from tests.models import model_of, node, value

SPEC = {"optimizer": {"kind": "adam", "learning_rate": 0.01}, "epochs": 1, "validation": None}
FORMATS = {
    "CSV": lambda rows: rows.to_csv(index=False).encode(),
    "JSON": lambda rows: rows.to_json(orient="records", lines=True).encode(),
    "Parquet": lambda rows: rows.to_parquet(),
}
ONE_HOT = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
ENCODERS = {
    "one-hot": ONE_HOT,
    "ordinal": OrdinalEncoder(),
    "imputed": make_pipeline(SimpleImputer(missing_values="", strategy="most_frequent"), ONE_HOT),
}
as_csv = FORMATS["CSV"]


def rows_of(categories):
    """`size` has the category `EU` too, in another spelling, so the columns' vocabularies must be kept apart."""
    places = np.arange(24) % len(categories)
    sizes = np.resize(["Eu", "Eu", "big", "small", "small"], 24)
    return pd.DataFrame({"size": sizes, "code": np.array(categories)[places], "target": places**2 / 2})


def regressor(rows, encoder=ONE_HOT):
    """The model's file, and its loss on the rows."""
    features = rows[["size", "code"]]
    fitted = make_pipeline(make_column_transformer((encoder, ["size", "code"])), Ridge()).fit(features, rows.target)
    model = to_onnx(fitted, initial_types=[(name, StringTensorType([None, 1])) for name in features])
    return model, pytest.approx(mean_squared_error(rows.target, fitted.predict(features)), rel=1e-3)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "categories",
    [
        *(["NA", "EU", "None"], ["null", "N/A"], ["1.10", "1.1", "2.0"], ["007", "7", "NA"], ["1", "2", "None"]),
        *(["$5", "$10", "$1,200"], ["10%", "12.5 %", "none"]),
    ],
    ids=" ".join,
)
def test_a_category_is_what_was_typed(bench, categories, form):
    rows = rows_of(categories)
    model, loss = regressor(rows)
    job = bench.train(model, FORMATS[form](rows), **SPEC)

    assert job.result.before.loss == loss
    assert job.warnings.keys() <= {"not_validated"}


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize(
    ("known", "given"),
    [
        (["NA", "eu", "Süd"], ["na", "EU", "SÜD"]),
        (["007", "044"], [7, 44]),
        (["1.10", "2.50", "3.0"], [1.1, 2.5, 3.0]),
    ],
    ids=["letter case", "zeros lost", "decimals lost"],
)
def test_another_spelling_is_read_as_the_models(bench, encoder, known, given):
    model, loss = regressor(rows_of(known), ENCODERS[encoder])
    job = bench.train(model, as_csv(rows_of(given)), **SPEC)

    assert job.result.before.loss == loss
    assert f"as {known[1]!r}" in job.warnings["categories_respelt"]


@pytest.mark.parametrize(("encoder", "gap"), [("one-hot", "nan"), ("one-hot", ""), ("imputed", "")])
def test_an_empty_cell_is_the_gap_that_the_model_knows(bench, encoder, gap):
    model, loss = regressor(rows_of(["a", "b", "a", gap]), ENCODERS[encoder])

    assert bench.train(model, as_csv(rows_of(["a", "b", "a", ""])), **SPEC).result.before.loss == loss


@pytest.mark.parametrize("as_one_array", [False, True])
def test_each_column_of_one_input_has_its_own_vocabulary(bench, as_one_array):
    rows = rows_of(["EU", "NA"])
    features = rows[["size", "code"]].to_numpy(str)
    fitted = make_pipeline(ONE_HOT, Ridge()).fit(features, rows.target)
    model = to_onnx(fitted, initial_types=[("X", StringTensorType([None, 2]))])
    lower = {"X": np.char.lower(features), "target": rows.target.to_numpy()}
    table = as_csv(rows.assign(size=lower["X"][:, 0], code=lower["X"][:, 1]))

    job = bench.train(model, lower if as_one_array else table, **SPEC)

    assert job.result.before.loss == pytest.approx(mean_squared_error(rows.target, fitted.predict(features)), rel=1e-3)
    assert "'eu' as 'EU', 'na' as 'NA'" in job.warnings["categories_respelt"]


def test_categories_that_the_model_lacks_are_counted_and_named(bench):
    model, _ = regressor(rows_of(["a", "1.10", "B", "b"]))
    job = bench.train(model, as_csv(rows_of(["a", "new", "new", "1.10", "1.1", "b"])), **SPEC)

    assert (
        "12 of 24 rows have a category that the model lacks: 'new' (8), '1.1' (4)."
        in job.warnings["unknown_categories"]
    )
    assert "categories_respelt" not in job.warnings


@pytest.mark.parametrize("kind", [Int64TensorType, FloatTensorType])
def test_numbered_categories_that_the_model_lacks_are_counted_too(bench, kind):
    fitted = make_pipeline(ONE_HOT, Ridge()).fit([[5, 1], [6, 2]], [0, 1])
    model = to_onnx(fitted, initial_types=[("X", kind([None, 2]))])
    job = bench.train(model, b"a,b,target\n5,1,0\n6,5,1\n6,2,1\n", **SPEC)

    assert (
        "In column 'b', 1 of 3 rows have a category that the model lacks: '5' (1)" in job.warnings["unknown_categories"]
    )


def test_a_category_on_which_the_model_would_fail_is_refused_by_name(bench):
    model, _ = regressor(rows_of(["a", "b"]), OneHotEncoder(sparse_output=False))

    with pytest.raises(InvalidSpec, match=r"'new' \(8\)") as refusal:
        bench.check(model, as_csv(rows_of(["a", "b", "new"])), **SPEC)

    assert refusal.value.code == "unknown_category"


@pytest.mark.parametrize(("known", "options"), [(["a", "b"], {}), (["a", "NA"], {"missing_values": "NA"})])
def test_na_is_missing_where_the_model_lacks_it_or_the_upload_says_so(bench, known, options, monkeypatch):
    def read(content):
        return ReadDataset(bench._file(content), "rows.csv", bench.scratch(), TableOptions(**options)).run()

    monkeypatch.setattr(bench, "read", read)

    with pytest.raises(InvalidSpec, match="Column 'code', row 2: a value is missing"):
        bench.check(regressor(rows_of(known))[0], as_csv(rows_of(["a", "NA"])), **SPEC)


def test_text_that_the_graph_works_on_itself_is_left_alone(bench):
    nodes = [
        node("StringNormalizer", ["code"], ["lower"], case_change_action="LOWER", locale="C"),
        node("CategoryMapper", ["lower"], ["number"], domain="ai.onnx.ml", cats_strings=["a"], cats_int64s=[1]),
        node("Cast", ["number"], ["float"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["float", "axis"], ["feature"]),
        node("MatMul", ["feature", "W"], ["Y"]),
    ]
    inputs, stored = [value("code", ["N"], TensorProto.STRING)], {"axis": [1], "W": np.float32([[2]])}
    model = model_of(nodes, inputs, {"Y": ["N", 1]}, stored, domains={"ai.onnx.ml": 1})
    job = bench.train(model, b"code,target\nA,2\na,2\n", **SPEC)

    assert job.result.before.loss == 0
    assert job.warnings.keys() <= {"not_validated"}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("known", "given"),
    [
        (["EU", "NA", "None"], ["EU", "NA", "None"]),
        (["cat", "dog", "null"], ["CAT", "Dog ", "NULL"]),
        (["1.1", "1.10", "2"], ["1.1", "1.10", "2"]),
        (["1.10", "1.20", "2.5"], [1.1, 1.2, 2.5]),
        (["007", "1", "NA"], ["007", "1", "NA"]),
    ],
    ids=str,
)
def test_labels_are_read_as_the_models_classes(bench, known, given, form):
    places = np.arange(30) % 3
    features = np.eye(3, dtype=np.float32)[places]
    fitted = LogisticRegression().fit(features, np.array(known)[places])
    rows = pd.DataFrame(features, columns=list("abc")).assign(target=np.array(given)[places])

    job = bench.train(to_onnx(fitted, features[:1]), FORMATS[form](rows), **SPEC)

    expected = log_loss(np.array(known)[places], fitted.predict_proba(features))
    assert job.result.before.loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("form", "labels"), [("JSON", ["007", "08"]), ("CSV", ["1.1", "1.10"])])
def test_a_new_head_gets_codes_as_its_classes(bench, form, labels):
    rows = pd.DataFrame({"a": [0.5, 1.5], "b": [1.5, 0.5], "target": labels})
    checked = bench.check(models.mlp((2, 4, 3)), FORMATS[form](rows), head={"kind": "replace"}, **SPEC)

    assert checked.spec.head.classes == labels


def test_numbers_in_quotes_still_feed_a_model(bench):
    plain = [{"a": 1.1, "b": 7, "target": 0.5}, {"a": -2, "b": 8, "target": 1.25}, {"a": None, "b": 9, "target": 2}]
    quoted = [{name: "N/A" if each is None else f"{each:.2f}" for name, each in row.items()} for row in plain]

    first, second = (
        bench.train(models.mlp((2, 1)), json.dumps(rows).encode(), missing="drop", **SPEC) for rows in (plain, quoted)
    )

    assert first.path.read_bytes() == second.path.read_bytes()


TAGGED = pd.DataFrame({"a": [0.5, 1.5, 2.5], "tags": [["red", "big"], [], ["red"]], "target": [0.5, 1.5, 1.0]})


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("spec", [{"target": "tags", "ignore": ["target"]}, {}], ids=["target", "input"])
def test_lists_of_tags_are_refused_where_a_job_would_use_them(bench, form, spec):
    with pytest.raises(InvalidSpec, match=r"Column 'tags' holds lists, such as .*red") as refusal:
        bench.check(models.mlp((1, 3)), FORMATS[form](TAGGED), **spec, **SPEC)

    assert refusal.value.code == "list_column"
    assert bench.check(models.mlp((1, 1)), FORMATS[form](TAGGED), ignore=["tags"], **SPEC).spec.inputs == {"X": "a"}


@pytest.mark.parametrize("form", ["JSON", "Parquet"])
def test_lists_of_class_numbers_are_no_labels_either(bench, form):
    rows = pd.DataFrame({"a": [0.5, 1.5], "target": [[0, 1], [1]]})

    with pytest.raises(InvalidSpec, match="holds lists"):
        bench.check(models.mlp((1, 2)), FORMATS[form](rows), **SPEC)
