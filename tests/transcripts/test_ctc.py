"""The loss `ctc` against torch, and its metrics against jiwer."""

import json

import jiwer
import numpy as np
import pandas as pd
import pytest
import torch

from onnxfit.errors import InvalidSpec, TrainingFailed
from onnxfit.losses import build_loss
from onnxfit.planning.planner import make_plan
from onnxfit.training import trunk
from tests import models
from tests.jobs import predict, without_numbers
from tests.models import node
from tests.text.tiny import give, jsonl, plan_of
from tests.training import plain_torch
from tests.transcripts import tiny
from tests.transcripts.tiny import CLASSES, evaluate

LINES = tiny.texts()
DATA = tiny.spoken(LINES)
LOGITS = predict(tiny.recogniser(), DATA)
LOSS = float(tiny.ctc(LOGITS, tiny.labels_of(LINES)))
SGD = {"optimizer": {"kind": "sgd", "learning_rate": 0.2}, "epochs": 3, "shuffle": False, "batch_size": 16}


def sgd(weights):
    return torch.optim.SGD(weights.values(), 0.2)


def by_torch(model, reduction="mean", classes=CLASSES):
    labels = tiny.labels_of(LINES, classes)

    def loss(weights, batch):
        return tiny.ctc(batch["X"] @ weights["W"], [labels[row] for row in batch["row"]], reduction=reduction)

    data = {"X": DATA["X"], "row": np.arange(len(LINES))}
    return plain_torch.train(model, data, loss, sgd, batch_size=16)


@pytest.mark.parametrize("order", tiny.ORDERS)
@pytest.mark.parametrize("ending", ["Identity", "Softmax", "LogSoftmax"])
def test_each_form_of_output_trains_as_in_torch(bench, order, ending):
    model = tiny.recogniser(order, ending)

    job = bench.train(model, DATA, classes=CLASSES, **SGD)

    plain_torch.assert_same(job, *by_torch(model))
    assert job.result.before.model_dump()["loss"] == pytest.approx(LOSS, rel=1e-5)
    assert without_numbers(job.model) == without_numbers(model)
    plan = make_plan(job.spec, bench.files, bench.scratch())
    assert plan.spec == job.spec
    assert plan.train.binding.fixed_rows is None


@pytest.mark.parametrize(("order", "batch"), [("time_first", 1), ("time_first", 3), ("rows_first", 3)])
def test_a_fixed_batch_trains_as_in_torch(bench, order, batch):
    model = tiny.recogniser(order, batch=batch)

    plain_torch.assert_same(bench.train(model, DATA, classes=CLASSES, **SGD), *by_torch(model))


def test_a_sum_over_an_alphabet_that_the_texts_barely_use_trains_as_in_torch(bench):
    classes, model = ["-", *"xyz", *CLASSES[1:], *"0123"], tiny.recogniser(classes=12)

    job = bench.train(model, DATA, classes=classes, losses=[{"kind": "ctc", "reduction": "sum"}], **SGD)

    plain_torch.assert_same(job, by_torch(model, "sum", classes)[0], tolerance=1e-3)


@pytest.mark.usefixtures("forking")
def test_replicas_and_accumulation_train_as_in_torch(bench):
    model = tiny.recogniser()

    job = bench.train(model, DATA, classes=CLASSES, replicas=2, **SGD | {"batch_size": 8, "accumulation": 2})

    plain_torch.assert_same(job, *by_torch(model))


def test_a_stopped_job_goes_on_to_the_same_file(bench):
    spec = SGD | {"classes": CLASSES, "validation": {"fraction": 0.2}, "early_stopping": {"metric": "cer"}}
    whole = bench.train(tiny.recogniser(), DATA, **spec)
    stopped = bench.train(tiny.recogniser(), DATA, stop_at=2, **spec)
    assert stopped.result is None

    stopped.stop_at = None
    assert bench.attempt(stopped).path.read_bytes() == whole.path.read_bytes()


def test_asking_to_compile_warns_and_trains_eagerly(bench):
    job = bench.train(tiny.recogniser(), DATA, classes=CLASSES, compile="on", **SGD)

    assert "length of each text" in job.warnings["not_compiled"]
    plain_torch.assert_same(job, *by_torch(tiny.recogniser()))


@pytest.mark.gpu
def test_on_cuda_it_is_deterministic_and_equals_torch(bench):
    model = tiny.recogniser("time_first", "LogSoftmax")
    first, second = (bench.train(model, DATA, classes=CLASSES, device="cuda", **SGD) for _ in range(2))

    plain_torch.assert_same(first, *by_torch(model), tolerance=1e-4)
    assert first.path.read_bytes() == second.path.read_bytes()
    assert "not_repeatable" not in first.warnings


@pytest.mark.gpu
def test_on_cuda_its_gradient_passes_torchs_strict_mode(bench):
    plan = plan_of(bench, tiny.recogniser(), DATA, classes=CLASSES)
    loss = build_loss(plan.train.terms[0], torch.device("cuda"))
    target = torch.tensor(plan.train.take(np.arange(len(LINES)))[1], device="cuda")
    on_gpu, on_cpu = (torch.tensor(LOGITS, device=device, requires_grad=True) for device in ("cuda", "cpu"))
    torch.use_deterministic_algorithms(True)
    try:
        loss.elements(on_gpu, target).mean().backward()
    finally:
        torch.use_deterministic_algorithms(False)

    tiny.ctc(on_cpu, tiny.labels_of(LINES)).backward()
    np.testing.assert_allclose(on_gpu.grad.cpu(), on_cpu.grad, atol=1e-6)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_the_error_rates_are_jiwers_and_the_weights_count(bench, batch_size):
    model = tiny.recogniser(matrix=np.eye(6, 5) + models.random(3, 6, 5, scale=0.3))
    logits, weights = predict(model, DATA), np.arange(len(LINES)) % 3
    read = [tiny.read(row) for row in logits]

    found = evaluate(bench, model, DATA | {"w": weights}, classes=CLASSES, sample_weight="w", batch_size=batch_size)

    scores = found.scores.model_dump()
    assert 0.05 < scores["cer"] == pytest.approx(jiwer.cer(LINES, read))
    assert scores["wer"] == pytest.approx(jiwer.wer(LINES, read))
    losses = tiny.ctc(logits, tiny.labels_of(LINES), reduction="none").numpy() / list(map(len, LINES))
    assert scores["loss"] == pytest.approx(np.average(losses, weights=weights), rel=1e-5)


def test_with_only_an_alphabet_it_learns_to_read_and_records_how(bench):
    job = bench.train(tiny.recogniser(), tiny.spoken(tiny.texts(120)), classes=CLASSES[1:], epochs=30)

    unseen = tiny.texts(50, seed=1)
    assert jiwer.cer(unseen, list(map(tiny.read, predict(job.model, tiny.spoken(unseen, seed=1))))) < 0.02
    metadata = {entry.key: entry.value for entry in job.model.metadata_props}
    assert json.loads(metadata["onnxfit.classes"]) == {"scores": CLASSES}
    assert json.loads(metadata["onnxfit.blank"]) == {"scores": [0]}
    assert evaluate(bench, job.model, tiny.spoken(unseen)).scores.model_dump()["cer"] < 0.02


def test_require_takes_an_error_rate(bench):
    spec = SGD | {"classes": CLASSES, "epochs": 1}
    with pytest.raises(TrainingFailed, match="wer"):
        bench.train(tiny.recogniser(), DATA, require=[{"metric": "wer", "at_most": 0.01}], **spec)

    job = bench.train(tiny.recogniser(), DATA, require=[{"metric": "cer", "min_gain": 0.1}], **spec | {"epochs": 20})
    assert job.result.after.model_dump()["cer"] < job.result.before.model_dump()["cer"] - 0.1


@pytest.mark.parametrize("validation", [None, {"fraction": 0.5}])
def test_a_lower_loss_that_reads_worse_is_not_returned(bench, validation):
    """The upload reads every row, but is so unsure that a step towards the blank lowers its loss."""
    model = tiny.recogniser(matrix=0.01 * np.eye(6, 5))
    data = tiny.spoken(LINES)
    data["X"][..., 5] = 1
    spec = SGD | {"classes": CLASSES, "epochs": 1, "validation": validation, "batch_size": 64}
    plain = bench.train(model, data, **spec).result
    assert plain.after.loss < plain.before.loss
    assert plain.after.model_dump()["cer"] > plain.before.model_dump()["cer"] + 0.1
    assert not plain.improved

    assert bench.train(model, data, keep_best=True, **spec).result.kept_original


def padded(lists, padding):
    return np.array([row + [padding] * (6 - len(row)) for row in lists])


@pytest.mark.parametrize("padding", [-1, -100, 0])
def test_padded_lists_of_labels_need_no_alphabet(bench, padding):
    data = DATA | {"target": padded(tiny.labels_of(LINES), padding)}

    found = evaluate(bench, tiny.recogniser(), data, losses=[{"kind": "ctc"}])

    assert found.scores.loss == pytest.approx(LOSS, rel=1e-5)


@pytest.mark.parametrize("form", ["numbers", "symbols", "parquet"])
def test_lists_of_different_lengths_in_a_table(bench, form):
    lists = [list(line) for line in LINES] if form == "symbols" else tiny.labels_of(LINES)
    rows = [{"X": x.tolist(), "target": labels} for x, labels in zip(DATA["X"], lists, strict=True)]
    data = pd.DataFrame(rows).to_parquet() if form == "parquet" else jsonl(rows)

    found = evaluate(bench, tiny.recogniser(), data, losses=[{"kind": "ctc"}], classes=CLASSES)

    assert found.scores.loss == pytest.approx(LOSS, rel=1e-5)


def test_a_last_blank_is_given_or_found(bench):
    classes = [*CLASSES[1:], "_"]
    model = tiny.recogniser(matrix=np.roll(4 * np.eye(6, 5), -1, axis=1))
    labels = tiny.labels_of(LINES, classes)
    wanted = float(tiny.ctc(predict(model, DATA), labels, blank=4))
    cases = [
        (DATA, {"classes": classes, "losses": [{"blank": -1}]}),
        (DATA, {"classes": classes}),
        (DATA, {"classes": classes[:-1]}),
        (DATA | {"target": padded(labels, -1)}, {"losses": [{"kind": "ctc"}]}),
    ]
    for data, spec in cases:
        scores = evaluate(bench, model, data, **spec).scores.model_dump()
        assert (scores["loss"], scores["cer"]) == (pytest.approx(wanted, rel=1e-5), 0), spec


@pytest.mark.parametrize("blank", [0, 4])
def test_an_unlisted_blank_is_found_by_what_the_model_reads_even_if_it_is_rare(bench, blank):
    data = tiny.spoken(["abc ab", "cab ba", "b ac a", "ca bca"] * 3)
    data["X"][:, 1:12:2] = data["X"][:, 0:12:2]  # each symbol lasts until the next
    model = tiny.recogniser(matrix=np.roll(4 * np.eye(6, 5), -bool(blank), axis=1))

    checked = bench.check(model, data, classes=CLASSES[1:])

    assert (checked.spec.losses[0].blank, checked.warnings) == (blank, [])


def test_an_unlisted_blank_that_nothing_shows_is_class_0_with_a_warning(bench):
    checked = bench.check(tiny.recogniser(matrix=np.eye(6, 5)[:, [4, 3, 0, 1, 2]]), DATA, classes=CLASSES[1:])

    assert checked.spec.losses[0].blank == 0
    assert [notice.code for notice in checked.warnings] == ["blank_guessed"]


def test_an_empty_text_is_all_blanks(bench):
    lines = ["", *LINES[1:]]

    found = evaluate(bench, tiny.recogniser(), DATA | {"target": np.array(lines)}, classes=CLASSES)

    assert found.scores.loss == pytest.approx(float(tiny.ctc(LOGITS, tiny.labels_of(lines))), rel=1e-5)


def as_csv(lines):
    table = pd.DataFrame(DATA["X"][: len(lines)].reshape(len(lines), -1)).add_prefix("x")
    return table.assign(text=lines).to_csv(index=False).encode()


@pytest.mark.parametrize(
    ("typed", "classes", "meant"),
    [
        (["007", "12", "0", "70"], "0127", None),
        (["1.10", "1.0", "0.2"], "012.", None),
        (["null", "nun", "l"], "nul ", None),
        (["12", "7", "100"], "0127", None),
        ([" ab\u00a0 c ", "Ab\tC", "a\u00adb"], "ABC ", ["AB C", "AB C", "AB"]),
        (["e\u0301a", "\uff41\u2019e", "\u00c9"], "ae\u00e9'", ["\u00e9a", "a'e", "\u00e9"]),
    ],
)
def test_texts_as_people_type_them(bench, typed, classes, meant):
    classes = ["<blank>", *classes]

    found = evaluate(bench, tiny.recogniser(), as_csv(typed), classes=classes)

    wanted = tiny.ctc(LOGITS[: len(typed)], tiny.labels_of(meant or typed, classes))
    assert found.scores.loss == pytest.approx(float(wanted), rel=1e-5)


def test_lacking_characters_are_named_with_their_rows_and_may_be_ignored(bench):
    typed = ["ab", "", "a, b", "c !"]
    with pytest.raises(InvalidSpec, match=r"row 3: ',', in 'a, b', is not.*'!' \(row 4\).*characters\": \",!\""):
        bench.check(tiny.recogniser(), as_csv(typed), classes=CLASSES, missing="drop")

    spec = {"classes": CLASSES, "missing": "drop", "losses": [{"ignore_characters": ",!"}]}
    found = evaluate(bench, tiny.recogniser(), as_csv(typed), **spec)
    wanted = tiny.ctc(LOGITS[[0, 2, 3]], tiny.labels_of(["ab", "a b", "c"]))
    assert found.scores.loss == pytest.approx(float(wanted), rel=1e-5)


def test_a_text_is_too_long_exactly_where_torchs_loss_is_infinite(bench):
    fitting, too_long = "aabbccabcab", "aabbccabcaa"
    assert tiny.ctc(LOGITS[:2], tiny.labels_of([fitting, too_long]), reduction="none").isinf().tolist() == [False, True]

    bench.check(tiny.recogniser(), as_csv(["a", "b", fitting]), classes=CLASSES, validation=None)
    with pytest.raises(InvalidSpec, match=f"row 3: '{too_long}' is too long. It needs 15 frames.* gives 14") as raised:
        bench.check(tiny.recogniser(), as_csv(["a", "b", too_long]), classes=CLASSES)
    assert raised.value.code == "text_too_long"


@pytest.mark.parametrize(
    ("target", "spec", "words"),
    [
        (DATA["target"], {}, "nothing names the alphabet"),
        (DATA["target"], {"classes": ["a", "b"]}, "has 5 classes, but `classes` lists 2"),
        (DATA["target"], {"classes": CLASSES, "losses": [{"blank": 5}]}, "`blank` is 5"),
        (np.tile([1, 9, -1], (40, 1)), {}, "row 1: the label 9 is not among"),
        (np.tile([1, 0, 4, 2], (40, 1)), {}, "row 1: the label 0 is the blank"),
        (np.tile([1.5, 2], (40, 1)), {}, "1.5 does not fit"),
    ],
)
def test_refusals_name_their_cause(bench, target, spec, words):
    with pytest.raises(InvalidSpec, match=words):
        bench.check(tiny.recogniser(), DATA | {"target": target}, **{"losses": [{"kind": "ctc"}]} | spec)


def test_a_validation_dataset_has_texts_of_its_own(bench):
    lines = ["abc abc", "cc"]
    other = tiny.spoken(lines, seed=2)

    job = bench.train(
        tiny.recogniser(), DATA, classes=CLASSES, validation={"dataset_id": bench.dataset_id(other)}, **SGD
    )

    assert job.result.after.loss == pytest.approx(float(tiny.ctc(predict(job.model, other), tiny.labels_of(lines))))


def test_a_classifier_of_no_stated_shape_with_a_blank_among_its_classes_is_still_one(bench):
    model, data = models.mlp((10, 3)), models.classification()
    model.graph.output[0].type.tensor_type.ClearField("shape")
    classes = ["<pad>", "a", "b"]

    spec = bench.check(model, data | {"target": np.array(classes)[data["target"]]}, classes=classes).spec

    assert spec.losses[0].kind == "cross_entropy"


def test_texts_with_no_alphabet_and_no_settings_are_asked_for_one(bench):
    with pytest.raises(InvalidSpec, match="vocabulary file, or list its whole alphabet"):
        bench.check(tiny.recogniser(), DATA)


def test_a_label_for_each_frame_is_still_classified(bench):
    give(bench, vocabulary=dict(zip(CLASSES, range(5), strict=True)))
    data = {"X": DATA["X"], "target": DATA["X"][..., :5].argmax(-1)}

    assert bench.check(tiny.recogniser(), data).spec.losses[0].kind == "cross_entropy"


def test_a_new_head_adds_the_characters_that_the_alphabet_lacks(bench):
    model = tiny.recogniser(classes=4, matrix=4 * np.eye(6, 5)[:, [0, 1, 2, 4]])
    model.metadata_props.add(key="character", value="a\nb")

    job = bench.train(model, tiny.spoken(tiny.texts(120)), head={}, epochs=20)

    assert job.spec.classes == CLASSES
    assert {entry.key: entry.value for entry in job.model.metadata_props}["character"] == "a\nb\nc"
    assert jiwer.cer(LINES, list(map(tiny.read, predict(job.model, DATA)))) < 0.02
    plan = make_plan(job.spec, bench.files, bench.scratch())
    assert plan.spec == job.spec
    start = plan.model.program.stored[plan.trained[0]].read()
    np.testing.assert_array_equal(start[:, [0, 1, 2, 4]], models.initializers(model)["W"])


def test_an_encoder_gets_a_head_with_the_texts_own_alphabet(bench):
    nodes = [node("MatMul", ["X", "W"], ["raw"]), node("Tanh", ["raw"], ["hidden"])]
    model = models.model_of(
        nodes, {"X": ["N", 14, 6]}, {"hidden": ["N", 14, 8]}, {"W": models.random(0, 6, 8, scale=1)}
    )

    job = bench.train(model, tiny.spoken(tiny.texts(120)), head={"kind": "add"}, losses=[{"kind": "ctc"}], epochs=30)

    assert job.spec.classes == ["<blank>", " ", "a", "b", "c"]
    assert jiwer.cer(LINES, [tiny.read(row, job.spec.classes) for row in predict(job.model, DATA, "logits")]) < 0.02


def test_a_cached_trunk_trains_as_in_torch(bench, monkeypatch):
    monkeypatch.setattr(trunk, "_pays", lambda *_: True)
    nodes = [node("MatMul", ["X", "first"], ["raw"]), node("Tanh", ["raw"], ["h"]), node("MatMul", ["h", "W"], ["Y"])]
    first, labels = models.random(1, 6, 6), tiny.labels_of(LINES)
    model = models.model_of(
        nodes, {"X": ["N", 14, 6]}, {"Y": ["N", 14, 5]}, {"first": first, "W": models.random(2, 6, 5)}
    )
    cached, reading_from = [], trunk.reading_from
    monkeypatch.setattr(trunk, "reading_from", lambda *given: cached.append(given) or reading_from(*given))

    job = bench.train(model, DATA, classes=CLASSES, freeze=["first"], **SGD)

    def loss(weights, batch):
        return tiny.ctc(batch["h"] @ weights["W"], [labels[row] for row in batch["row"]])

    data = {"h": np.tanh(DATA["X"] @ first), "row": np.arange(len(LINES))}
    assert cached
    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, sgd, batch_size=16))


def test_the_pull_on_the_outputs_is_each_frames_divergence(bench):
    model, labels = tiny.recogniser("classes_first"), tiny.labels_of(LINES)
    start = torch.tensor(models.initializers(model)["W"]).double()

    job = bench.train(model, DATA, classes=CLASSES, preserve={"outputs": 2.0}, **SGD)

    def loss(weights, batch):
        now, before = (torch.distributions.Categorical(logits=batch["X"] @ each) for each in (weights["W"], start))
        pull = torch.distributions.kl_divergence(before, now).mean()
        return tiny.ctc(now.logits, [labels[row] for row in batch["row"]]) + 2 * pull

    data = {"X": DATA["X"], "row": np.arange(len(LINES))}
    plain_torch.assert_same(job, plain_torch.train(model, data, loss, sgd, batch_size=16)[0])


def test_bf16_stays_near_torch(bench):
    job = bench.train(tiny.recogniser(), DATA, classes=CLASSES, precision="bf16", **SGD)

    plain_torch.assert_same(job, by_torch(tiny.recogniser())[0], tolerance=0.02)


def test_a_streaming_model_spells_along_each_row(bench):
    nodes = [
        node("MatMul", ["X", "W"], ["new"]),
        node("Mul", ["h", "half"], ["old"]),
        node("Add", ["new", "old"], ["hn"]),
    ]
    nodes.append(node("Identity", ["hn"], ["scores"]))
    stored = {"W": models.random(0, 6, 5), "half": np.float32(0.5)}
    model = models.model_of(nodes, {"X": [1, 6], "h": [1, 5]}, {"scores": [1, 5], "hn": [1, 5]}, stored)

    found = evaluate(bench, model, DATA, classes=CLASSES, state={"h": "hn"})

    decay = np.tril(0.5 ** np.subtract.outer(np.arange(14.0), np.arange(14)))
    wanted = tiny.ctc(decay @ DATA["X"] @ stored["W"], tiny.labels_of(LINES))
    assert found.scores.loss == pytest.approx(float(wanted), rel=1e-5)


def test_a_recogniser_that_cannot_read_yet_gets_a_long_job(bench):
    """Its features say nothing, so no trial gets past the blanks."""
    data = DATA | {"X": models.random(5, 40, 14, 6)}

    job = bench.train(tiny.recogniser(), data, classes=CLASSES, validation={"fraction": 0.2}, stop_at=1)

    assert job.spec.epochs == 300
    assert job.spec.optimizer.learning_rate == pytest.approx(0.15 / 30**0.5, rel=0.05)
