"""Jobs on streaming models, against the same network in plain torch, or a loop of calls to onnxruntime."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch

from onnxfit.errors import InvalidSpec
from tests.models import initializers, model_of, node, random
from tests.streaming import networks
from tests.streaming.networks import CHUNK, WEIGHTS, evaluation, in_torch, sequences

RATE = {"inputs": {"sr": {"value": 16000}}}
SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.3}, "epochs": 2, "batch_size": 5, "shuffle": False}
# Each form with how many frames make one of its steps, and the fields that it needs.
FORMS = {
    "time first": (networks.time_first, 1, {}),
    "time major": (networks.time_major, 1, {}),
    "batch first": (networks.batch_first, 1, {}),
    "a layer on one frame": (partial(networks.batch_first, 1), 1, {}),
    "chunks": (partial(networks.batch_first, CHUNK), CHUNK, {}),
    "chunks, batch of 1": (partial(networks.batch_first, CHUNK, 1), CHUNK, {}),
    "cell": (partial(networks.cell, "batch"), 1, {}),
    "cell, batch of 1": (partial(networks.cell, 1), 1, {}),
    "cell, no batch": (networks.cell, 1, {}),
    "cell under an If": (networks.cell_under_an_if, 1, RATE),
}


def plain_training(data, unroll=None, loss_of=torch.nn.functional.mse_loss):
    """Returns the first loss on all rows, and the last weights."""
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in WEIGHTS.items()}
    x, target = torch.tensor(data["x"]), torch.tensor(data["target"])
    first, optimizer = loss_of(in_torch(weights, x), target).item(), torch.optim.SGD(weights.values(), 0.3)
    for frames, wanted in list(zip(x.split(5), target.split(5), strict=True)) * 2:
        optimizer.zero_grad()
        loss_of(in_torch(weights, frames, unroll), wanted).backward()
        optimizer.step()
    return first, {name: values.detach().numpy() for name, values in weights.items()}


def assert_equals_plain_training(job, *arguments):
    first, weights = plain_training(*arguments)
    assert job.result.before.loss == pytest.approx(first, rel=1e-4)
    for name, values in weights.items():
        np.testing.assert_allclose(initializers(job.model)[name], values, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_found_unaided_and_trains_as_plain_torch_does(bench, form):
    build, _, fields = FORMS[form]
    job = bench.train(build(), sequences(), **SPEC, **fields, compile="off")

    assert job.spec.state == {"h": "hn"}
    assert "not_batched" not in job.warnings
    assert_equals_plain_training(job, sequences())


@pytest.mark.parametrize("form", ["time first", "time major", "batch first", "chunks", "cell under an If"])
def test_gradients_stop_after_unroll_steps_and_the_state_goes_on(bench, form, mode):
    build, frames, fields = FORMS[form]
    job = bench.train(build(), sequences(), **SPEC, **fields, unroll=2, compile=mode)

    assert "not_compiled" not in job.warnings
    assert_equals_plain_training(job, sequences(), 2 * frames)


@pytest.mark.parametrize("form", ["time first", "cell", "cell, batch of 1"])
def test_scores_do_not_depend_on_the_batch_size(bench, form):
    losses = [evaluation(bench, FORMS[form][0](), sequences(), batch_size=size).scores.loss for size in (1, 5, 64)]

    assert losses == pytest.approx([plain_training(sequences())[0]] * 3, rel=1e-5)


@pytest.mark.parametrize("form", ["time first", "chunks", "cell under an If"])
def test_the_stored_spec_gives_the_same_plan(bench, form):
    build, _, fields = FORMS[form]
    stored = bench.check(build(), sequences(steps=300), **SPEC, **fields).spec
    again = bench.check(build(), sequences(steps=300), **stored.model_dump(exclude={"model_id", "dataset_id"})).spec

    assert stored.unroll == 256
    assert again.model_dump(exclude={"model_id", "dataset_id"}) == stored.model_dump(exclude={"model_id", "dataset_id"})


def test_a_branch_that_the_rate_does_not_take_keeps_its_weights(bench):
    model, decay = networks.cell_under_an_if(), {"kind": "adamw", "learning_rate": 0.01, "weight_decay": 0.5}
    job = bench.train(model, sequences(), **RATE, optimizer=decay, epochs=1)

    assert np.array_equal(initializers(job.model)["other"], initializers(model)["other"])
    assert not np.array_equal(initializers(job.model)["R"], WEIGHTS["R"])


def streamed(model, rows, state, first):
    """Call the file once for each piece of each row, as its users do."""
    session, results = onnxruntime.InferenceSession(model.SerializeToString()), []
    for pieces in rows:
        carried = first
        for piece in pieces:
            y, carried = session.run(None, {"x": piece[None], state: carried})
            results.append(y[0])
    return np.reshape(results, (len(rows), -1, *results[0].shape))


@pytest.mark.parametrize("in_one_piece", [False, True])
def test_a_convolutions_cache_is_carried_from_chunk_to_chunk(bench, in_one_piece):
    model, chunks = networks.with_a_convolution_cache(), random(0, 40, 4, 4, CHUNK, scale=1)
    run = partial(streamed, rows=chunks, state="cache_in", first=np.zeros((1, 4, 2), np.float32))
    target = run(model)[..., ::-1, :].copy()
    data = {"x": chunks, "target": target}
    if in_one_piece:
        data = {name: np.concatenate(list(values.swapaxes(0, 1)), -1) for name, values in data.items()}
    job = bench.train(model, data, **SPEC)

    assert job.result.before.loss == pytest.approx(np.mean((run(model) - target) ** 2), rel=1e-4)
    assert job.result.after.loss == pytest.approx(np.mean((run(job.model) - target) ** 2), rel=1e-2, abs=1e-6)
    assert job.result.after.loss < 0.01 * job.result.before.loss


def test_a_cache_that_grows_starts_empty(bench):
    model, data = networks.with_a_growing_cache(), sequences()
    job = bench.train(model, data, **SPEC)

    for scores, each in ((job.result.before, model), (job.result.after, job.model)):
        results = streamed(each, data["x"][:, :, None], "memory", np.zeros((1, 0, 4), np.float32))
        assert scores.loss == pytest.approx(np.mean((results[:, :, 0] - data["target"]) ** 2), rel=1e-4)
    assert job.result.after.loss < job.result.before.loss


def test_labels_for_each_step_may_be_ignored_where_a_row_has_ended(bench):
    data = sequences()
    data["target"] = np.where(np.arange(9) < np.arange(12)[:, None] % 7 + 3, data["target"].argmax(-1), -100)
    job = bench.train(networks.cell("batch"), data, **SPEC)

    assert_equals_plain_training(job, data, None, lambda y, labels: torch.nn.functional.cross_entropy(y.mT, labels))


@pytest.mark.parametrize("form", ["time first", "batch first", "cell", "chunks"])
def test_a_target_for_a_whole_row_is_compared_with_its_last_step(bench, form):
    data = sequences()
    data["target"] = data["target"][:, 0].argmax(-1)
    job = bench.train(FORMS[form][0](), data, **SPEC)

    assert_equals_plain_training(job, data, None, lambda y, labels: torch.nn.functional.cross_entropy(y[:, -1], labels))


def test_a_stopped_job_goes_on_to_the_same_weights(bench):
    job = bench.train(networks.cell("batch"), sequences(), stop_at=2, **SPEC)
    assert job.result is None
    job.stop_at = None

    assert_equals_plain_training(bench.attempt(job), sequences())


@pytest.mark.parametrize("form", ["time first", "cell"])
def test_a_default_job_learns_to_remember_and_is_judged_on_longer_rows(bench, form):
    def delayed(rows, steps):
        x = random(rows, rows, steps, 4, scale=0.5)
        return {"x": x, "target": np.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1, :2]}

    other = delayed(10, 11)
    job = bench.train(FORMS[form][0](), delayed(200, 6), validation={"dataset_id": bench.dataset_id(other)}, epochs=30)

    trained = {name: torch.tensor(values) for name, values in initializers(job.model).items()}
    error = np.mean((in_torch(trained, other["x"]).numpy() - other["target"]) ** 2)
    assert job.result.after.loss == pytest.approx(error, rel=1e-3)
    assert error < 0.2 * other["target"].var()


def test_a_state_that_has_a_column_is_an_input_like_any_other(bench):
    data = {name: values[:, 0] for name, values in sequences().items()} | {"h": random(0, 12, 5)}

    assert bench.check(networks.cell("batch"), data, losses=[{"output": "y"}]).spec.state is None


def test_single_steps_get_no_state_unasked_and_a_warning_if_asked(bench):
    model, data = networks.cell("batch"), {name: values[:, 0] for name, values in sequences().items()}
    with pytest.raises(InvalidSpec, match=r'seems to be its state.*"state": {"h": "hn"}'):
        bench.check(model, data)

    assert "single_steps" in {each.code for each in bench.check(model, data, state={"h": "hn"}).warnings}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"state": {"hn": "h"}}, "names the input 'hn', but the model's inputs are 'x'"),
        ({"state": {"h": "new"}}, "names the output 'new'"),
        ({"state": {"h": "y"}}, r"'y' \(float32, \['batch', 3, 2\]\) cannot feed the input 'h'"),
        ({"state": {}}, "Nothing feeds the model's input 'h'.*add it to `state`"),
        ({"optimizer": {"kind": "lbfgs"}}, "`state`"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(bench, fields, message):
    with pytest.raises(InvalidSpec, match=message):
        bench.check(networks.batch_first(CHUNK), sequences(), **fields)


def test_frames_of_another_width_are_refused(bench):
    data = sequences() | {"x": random(0, 12, 9, 5)}

    with pytest.raises(InvalidSpec, match=r"a whole number of those.*rows of shape \[9, 5\]"):
        bench.check(networks.batch_first(CHUNK), data, state={"h": "hn"})


def test_a_fixed_batch_is_not_taken_for_a_chunk_of_frames(bench):
    with pytest.raises(InvalidSpec, match="a fixed batch of 3 sequences"):
        bench.check(networks.cell(3), sequences())


def test_a_rows_last_chunk_may_be_short(bench):
    data = sequences(steps=10)

    assert_equals_plain_training(bench.train(networks.batch_first(CHUNK), data, **SPEC), data)


def test_a_sigmoid_in_each_branch_of_an_if_gives_probabilities(bench):
    model, data = networks.cell_under_an_if(), sequences()
    for branch in model.graph.node[1].attribute:
        branch.g.node.append(node("Sigmoid", [branch.g.output[0].name], [f"{branch.name}.chance"]))
        branch.g.output[0].name = f"{branch.name}.chance"
    data["target"] = np.float32(data["target"] > 0)

    assert bench.check(model, data, **RATE).spec.losses[0].kind == "binary_cross_entropy"


def test_a_new_head_takes_a_label_for_each_step(bench):
    data = sequences(rows=60)
    data["target"] = np.array(["a", "b", "c"])[data["x"][..., :3].argmax(-1)]
    job = bench.train(networks.cell("batch"), data, head={}, optimizer={"learning_rate": 0.05}, epochs=30)

    assert job.spec.head.classes == ["a", "b", "c"]
    assert job.result.after.accuracy > 0.8


def test_a_spec_that_feeds_the_state_itself_may_train_on_the_new_state(bench):
    data = sequences()
    data["target"] = np.tanh(data["x"][:, -1, :1].repeat(networks.WIDTH, 1))

    checked = bench.check(networks.batch_first(batch=1), data, inputs={"h": {"value": 0}})

    assert (checked.spec.losses[0].output, checked.spec.state, checked.spec.unroll) == ("hn", None, None)


def test_an_input_that_lacks_its_column_is_no_state_if_its_output_is_the_only_result(bench):
    nodes = [node("MatMul", ["image_in", "W"], ["mixed"]), node("Mul", ["mixed", "mask"], ["image_out"])]
    shape = ["N", 9, 4]
    model = model_of(nodes, {"image_in": shape, "mask": shape}, {"image_out": shape}, {"W": random(0, 4, 4)})
    data = {name: random(at, 12, 9, 4) for at, name in enumerate(["x", "mask", "target"])}

    with pytest.raises(InvalidSpec, match="Nothing feeds the model's input 'image_in'"):
        bench.check(model, data)
