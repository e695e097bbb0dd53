import numpy as np
import pytest

from onnxfit.cli import specs
from onnxfit.errors import InvalidInput


def from_file(folder, name, content, *assignments):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return specs.compose(folder / name, {}, list(assignments))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", "compile: on  # no truth value\r\nclip_norm: 1e-3\r\nclasses: [no, yes]"),
        ("a.yml", "compile: on\nclip_norm: 1e-3\nclasses: [no, yes]".encode("utf-16")),
        ("a.JSON", '\ufeff{\n\t"compile": "on", "clip_norm": 1e-3, "classes": ["no", "yes"]}'),
        ("63", '{"compile": "on", "clip_norm": 1e-3, "classes": ["no", "yes"]}'),
    ],
)
def test_spec_files_mean_the_same(tmp_path, name, content):
    assert from_file(tmp_path, name, content) == {"compile": "on", "clip_norm": 0.001, "classes": ["no", "yes"]}


def test_assignment_changes_one_place_even_where_yaml_shares_it(tmp_path):
    content = "optimizer: &o {kind: sgd}\ngroups: [{match: [a], optimizer: *o}]"

    spec = from_file(tmp_path, "a.yaml", content, "optimizer.kind=adam", "losses.0.name=a=b", "groups.0.match.1=b")

    assert spec == {
        "optimizer": {"kind": "adam"},
        "groups": [{"match": ["a", "b"], "optimizer": {"kind": "sgd"}}],
        "losses": [{"name": "a=b"}],
    }


@pytest.mark.parametrize(
    ("content", "assignment", "named"),
    [
        ("epochs: 1\nepochs: 2", "seed=1", "line 2: found duplicate key"),
        ("epochs: [", "seed=1", "not valid YAML"),
        ("", "seed=1", "must have fields"),
        ("- 1", "seed=1", "must have fields"),
        ("a: !!python/object/apply:print [1]", "seed=1", "not valid YAML"),
        ("a: &a [*a]", "seed=1", "aliases"),
        (b"\xff\x00\x80", "seed=1", "not valid YAML"),
        ("epochs: 1", "epochs.x=1", "no place for 'x'"),
        ("{}", "losses.3.kind=mse", "no place for '3'"),
        ("{}", "epochs", "NAME=VALUE"),
    ],
)
def test_bad_spec_is_refused_by_its_cause(tmp_path, content, assignment, named):
    with pytest.raises(InvalidInput, match=named):
        from_file(tmp_path, "a.yaml", content, assignment)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("accuracy >= 0.9", {"metric": "accuracy", "at_least": 0.9}),
        ("rmse/price<=1e+3", {"metric": "rmse/price", "at_most": 1000}),
        ("auc+0.01", {"metric": "auc", "min_gain": 0.01}),
        ("loss", {"metric": "loss"}),
    ],
)
def test_requirement_is_read(text, expected):
    assert specs.requirement(text) == expected


def test_options_add_to_what_the_file_forbids_and_set_overrides_both(tmp_path):
    (file := tmp_path / "a.yaml").write_text("require: [{metric: auc}]\nfreeze: [a]\noptimizer: sgd")
    fields = {"require": [{"metric": "loss"}], "freeze": None, "optimizer.learning_rate": 1, "validation.fraction": 0.3}

    assert specs.compose(file, fields, ["validation=0.1"]) == {
        "require": [{"metric": "auc"}, {"metric": "loss"}],
        "freeze": ["a"],
        "optimizer": {"kind": "sgd", "learning_rate": 1},
        "validation": {"fraction": 0.1},
    }


@pytest.mark.parametrize(
    ("spec", "wanted", "expected"),
    [
        ({}, True, {}),
        ({"validation": "auto"}, True, {}),
        ({"validation": None}, True, None),
        ({"validation": {"group_by": "id"}}, True, {"group_by": "id"}),
        ({"validation": {"dataset_id": "d"}}, True, {"dataset_id": "d"}),
        ({"validation": {"dataset_id": "d", "fraction": 0.5}}, True, {"fraction": 0.5}),
        ({"validation": {"folds": 3, "fraction": 0.5}}, True, {"fraction": 0.5}),
        ({"validation": {"fraction": 0.1}}, False, None),
    ],
)
def test_rows_are_held_out_unless_told_otherwise(spec, wanted, expected):
    specs.hold_rows_out(spec, wanted=wanted)

    assert spec["validation"] == expected


@pytest.mark.parametrize(
    ("text", "black", "white"),
    [("0..1", 0, 1), ("-1..1", -1, 1), ("0..255", 0, 255), ("127/128", -127 / 128, 1), ("5,5,5/2", -2.5, 125)],
)
def test_pixels_option_gives_the_range_that_it_names(text, black, white):
    entry = specs.with_pixels({}, text)["preprocess"]["*"]
    scaled = (np.array([[0], [255]]) * entry["scale"] - entry["mean"]) / (entry["std"] or 1)
    assert np.allclose(scaled, [[black], [white]])


def test_pixels_option_replaces_only_the_scaling_of_the_specs_images():
    given = {"photo": {"flip": "both", "scale": 2, "mean": 3}, "title": {"kind": "text"}}
    photo = {"kind": "image", "flip": "both", "preset": "imagenet", "scale": None, "mean": None, "std": None}

    assert specs.with_pixels({"preprocess": given}, "imagenet") == {"preprocess": given | {"photo": photo}}
    for text in ("1..0", "unit", "1/2/3"):
        with pytest.raises(InvalidInput, match="--pixels"):
            specs.with_pixels({}, text)


def test_options_for_audio_go_to_the_specs_own_entries_or_else_to_all_columns():
    entries = {"noisy": {"kind": "audio", "rate": 8000, "normalize": True}, "text": {"kind": "text"}}
    changed = entries | {"noisy": {"kind": "audio", "rate": 16000, "normalize": True}}

    assert specs.with_audio({"preprocess": entries}, rate=16000, frame_step=None) == {"preprocess": changed}
    assert specs.with_audio({}, frame_step=512) == {"preprocess": {"*": {"kind": "audio", "frame_step": 512}}}
    assert specs.with_audio({}, rate=None) == {}
