"""Each kind of data that does not belong is refused with its cause, and passes once its fix is applied."""

import io
import json
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from tests import models
from tests.jobs import predict
from tests.models import model_of, node
from tests.planning.mismatch.cases import (
    assert_accepted,
    features,
    fitted,
    halves,
    refusal,
    standard,
    upload,
    warnings_of,
    with_features,
)


def suggested_inputs(detail):
    return json.loads(re.search(r'"inputs": (\{.*?\})', detail)[1])


def swapped(names):
    return [names[-1], *names[1:-1], names[0]]


@pytest.mark.parametrize(
    ("table", "scaler", "reorder"),
    [
        ("wine", StandardScaler, sorted),
        ("wine", StandardScaler, swapped),
        ("wine", None, reversed),
        ("cancer", None, reversed),
        ("iris", MinMaxScaler, sorted),
        ("diabetes", StandardScaler, sorted),
        ("diabetes", None, reversed),
    ],
)
def test_columns_in_another_order_get_the_right_one(bench, table, scaler, reorder):
    old, new = halves(table)
    model, names = fitted(old, scaler), list(features(old))
    new = new[[*reorder(names), "target"]]

    inputs = suggested_inputs(refusal(bench, model, new))

    assert inputs == {"X": names}
    assert_accepted(bench, model, new, inputs=inputs)


def test_numbered_columns_that_were_sorted_as_text_get_their_natural_order(bench):
    model, x = models.mlp((12, 1)), models.random(0, 200, 12, scale=1)
    names = [f"x{at}" for at in range(12)]
    rows = pd.DataFrame(x, columns=names).assign(target=predict(model, {"X": x})[:, 0] + models.random(1, 200))

    assert suggested_inputs(refusal(bench, model, rows[sorted(rows)])) == {"X": names}


def test_an_array_in_another_order_is_mended_by_its_parts(bench):
    old, new = halves("wine")
    model, data = fitted(old, StandardScaler), {"X": features(new).to_numpy()[:, ::-1], "target": new.target.to_numpy()}

    inputs = suggested_inputs(refusal(bench, model, data))

    assert inputs == {"X": [f"X[{at}]" for at in reversed(range(13))]}
    assert_accepted(bench, model, data, inputs=inputs)


@pytest.mark.parametrize("spec", [{}, {"init": "glorot"}, {"head": {}}])
def test_constants_that_scale_the_input_show_the_order_whatever_the_weights(bench, spec):
    old, new = halves("wine")
    stored = {"mean": np.float32(features(old).mean()), "std": np.float32(features(old).std())}
    nodes = [node("Sub", ["X", "mean"], ["c"]), node("Div", ["c", "std"], ["z"]), node("MatMul", ["z", "W"], ["y"])]
    model = model_of(nodes, {"X": ["N", 13]}, {"y": ["N", 3]}, stored | {"W": models.random(0, 13, 3)})

    assert suggested_inputs(refusal(bench, model, new[sorted(new)], **spec)) == {"X": list(features(old))}
    assert_accepted(bench, model, new, **spec)


@pytest.mark.parametrize("scaler", [StandardScaler, None])
@pytest.mark.parametrize("place", [0, 9])
def test_an_id_in_place_of_a_feature_is_named(bench, scaler, place):
    old, new = halves("diabetes")
    new = new.drop(columns="sex")
    new.insert(place, "patient_id", np.arange(len(new)))

    detail = refusal(bench, fitted(old, scaler), new)

    assert "'patient_id' looks like an id" in detail
    assert ("no column fits feature 2 of 10" if scaler else "the other features") in detail


@pytest.mark.parametrize(("name", "spell"), [("id", str), ("record", str), ("CustomerID", "C-{}".format)])
def test_a_surplus_id_is_named(bench, name, spell):
    old, new = halves("wine")
    model = fitted(old, StandardScaler)
    new.insert(0, name, [spell(1000 + at) for at in range(len(new))])

    assert f'"ignore": ["{name}"]' in refusal(bench, model, new)
    assert f'"ignore": ["{name}"]' in refusal(bench, model, new, "shape_mismatch", mismatch="train")
    assert_accepted(bench, model, new, ignore=[name])


def test_a_surplus_column_that_is_no_id_is_a_shape_mismatch(bench):
    old, new = halves("wine")

    assert "rows of shape [14]" in refusal(bench, fitted(old), new.assign(more=new.ash), "shape_mismatch")


@pytest.mark.parametrize(
    ("in_training", "in_data", "words"),
    [
        (np.log, np.asarray, "With log(target)"),
        (np.log, lambda target: 1.3 * target, "predicts the logarithm"),
        (np.log10, np.asarray, "With log10(target)"),
        (np.asarray, np.log, "The target is a logarithm"),
        (standard, np.asarray, "predicts a standardised target"),
        (np.asarray, standard, "The target is standardised"),
    ],
)
def test_a_transformed_target_is_named(bench, in_training, in_data, words):
    old, new = halves("diabetes")
    model = fitted(old.assign(target=in_training(old.target)), StandardScaler)

    assert words in refusal(bench, model, new.assign(target=in_data(new.target)))
    assert_accepted(bench, model, new.assign(target=in_training(new.target)))


def min_max(values):
    return (values - values.min()) / (values.max() - values.min())


@pytest.mark.parametrize(
    ("table", "scale", "words"),
    [("wine", standard, "standardised"), ("iris", standard, "standardised"), ("diabetes", min_max, "from 0 to 1")],
)
def test_a_scaler_that_was_left_outside_is_named(bench, table, scale, words):
    old, new = halves(table)
    model = fitted(with_features(old, scale))

    assert re.search(f"scaled outside its graph.*With each column (scaled )?{words}", refusal(bench, model, new))
    assert_accepted(bench, model, with_features(new, scale))


def test_pixels_on_the_wrong_scale_are_named_in_image_files(bench):
    old, new = halves("digits")
    linear = fitted(with_features(old, lambda pixels: pixels / 16)).graph.node[0]
    weights = {each.name: np.float32(each.floats) for each in linear.attribute}
    nodes = [node("Flatten", ["image"], ["x"]), node("Gemm", ["x", "W", "b"], ["y"], transB=1)]
    stored = {"W": weights["coefficients"].reshape(10, 64), "b": weights["intercepts"]}
    model, archive = model_of(nodes, {"image": ["N", 1, 8, 8]}, {"y": ["N", 10]}, stored), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for at, (*pixels, label) in enumerate(new[:200].itertuples(index=False)):
            with files.open(f"{label}/{at}.png", "w") as file:
                Image.fromarray(np.uint8(np.reshape(pixels, (8, 8)) * 255 / 16)).save(file, "png")

    def scaled(scale):
        return {"preprocess": {"image": {"kind": "image", "scale": scale}}}

    assert re.search(r"divided by 255.*`scale` in `preprocess`", refusal(bench, model, archive.getvalue(), **scaled(1)))
    assert "multiplied by 255" in refusal(bench, model, archive.getvalue(), **scaled(1 / 255**2))
    assert_accepted(bench, model, archive.getvalue(), **scaled(1 / 255))


@pytest.mark.parametrize(("scaler", "scale"), [(StandardScaler, standard), (MinMaxScaler, min_max)])
def test_data_that_the_graph_would_scale_again_is_refused(bench, scaler, scale):
    old, new = halves("wine")

    assert "scaled already" in refusal(bench, fitted(old, scaler), with_features(new, scale))


def with_totals(rows, **cells):
    return pd.concat([rows.astype(object), pd.DataFrame([dict(rows.sum(numeric_only=True)) | cells])])


@pytest.mark.parametrize(
    ("table", "cells", "spec"),
    [
        ("diabetes", {}, {}),
        ("diabetes", {}, {"init": "normal", "validation": {"fraction": 0.5}}),
        ("diabetes", {"age": "Total"}, {}),
        ("diabetes", {"age": None, "sex": None}, {}),
        ("wine", {}, {}),  # whose sum of the labels is no class
    ],
)
def test_a_row_of_totals_is_named_before_its_cells_are(bench, table, cells, spec):
    old, new = halves(table)

    detail = refusal(bench, fitted(old), with_totals(new, **cells), **spec)

    assert f"Row {len(new) + 1} is a row of totals" in detail
    assert f"max_rows={len(new)}" in detail


def test_totals_are_found_among_the_rows_and_in_arrays(bench):
    old, new = halves("diabetes")
    rows = np.roll(with_totals(new).to_numpy(float), 7, axis=0)

    assert "Row 7 is a row of totals" in refusal(bench, fitted(old), {"X": rows[:, :-1], "target": rows[:, -1]})


def test_totals_that_are_dropped_for_their_gaps_do_no_harm(bench):
    old, new = halves("diabetes")
    new.loc[3, "age"] = None

    assert_accepted(bench, fitted(old), with_totals(new, sex=None), missing="drop")
    assert "row of totals" in refusal(bench, fitted(old), with_totals(new), missing="drop")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(with_totals, "row of totals"), (lambda rows: rows.assign(target=np.log(rows.target)), "is a logarithm")],
)
def test_a_validation_dataset_is_checked_too(bench, spoil, words):
    old, new = halves("diabetes")
    validation = {"dataset_id": bench.dataset_id(upload(spoil(old)))}

    assert re.match(f"In the validation dataset: .*{words}", refusal(bench, fitted(old), new, validation=validation))


def test_mismatch_train_turns_the_refusal_into_a_warning(bench):
    old, new = halves("wine")
    model, new = fitted(old, StandardScaler), new[sorted(new)]

    warning = warnings_of(bench, model, new, mismatch="train")["data_mismatch"]

    assert refusal(bench, model, new, seed=5) == f'{warning} To train on the data as it is, give "mismatch": "train".'


def test_the_scores_of_weights_that_are_discarded_are_no_evidence(bench):
    old, new = halves("wine")
    model = fitted(with_features(old, standard))

    assert "scaled outside" in refusal(bench, model, new)
    assert_accepted(bench, model, new, init="glorot")


def test_a_model_with_a_fixed_batch_is_checked(bench):
    model, x = models.mlp((10, 1)), models.random(0, 100, 10, scale=1)
    data = {"X": 50 * x + 200, "target": predict(model, {"X": x})}
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 3

    assert "scaled outside" in refusal(bench, model, data)
