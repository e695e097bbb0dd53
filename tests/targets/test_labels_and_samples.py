"""A loss on a label is taken on the scores behind it, and one on a sampled output on its mean."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper

from onnxfit.errors import InvalidSpec
from onnxfit.schemas.tasks import CheckSpec, Evaluate
from onnxfit.spec import EvaluationSpec
from tests import models
from tests.jobs import predict, without_numbers
from tests.models import model_of, node, random, value

INT64, BOOL, STRING = TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING
ADAM = {"optimizer": {"learning_rate": 0.05}, "epochs": 15}
X = random(0, 160, 4, scale=1)
LABELS = X[:, :3].argmax(1)
STORED = {"A": random(1, 4, 3), "B": random(2, 3, 3), "V": random(3, 3, 1)}
STATE = np.tanh(X @ STORED["A"])
SCORES = STATE @ STORED["B"]
NAMES = np.array(["stay", "left", "jump"])


def policy(tail, kind=INT64, stored=None, inputs=None, opset=17):
    """`tail` makes `Y` from the scores `z`. Beside it are a state as wide as the scores, and a value."""
    nodes = [node("MatMul", ["X", "A"], ["a"]), node("Tanh", ["a"], ["state"]), node("MatMul", ["state", "B"], ["z"])]
    nodes += [node("MatMul", ["state", "V"], ["value"]), *tail]
    outputs = [value("Y", None, kind), value("state", ["N", 3]), value("value", ["N", 1])]
    inputs = {"X": ["N", 4]} | (inputs or {})
    return model_of(nodes, inputs, outputs, STORED | (stored or {}), opset, {"ai.onnx.ml": 2})


def cross_entropy(scores, labels):
    return float(F.cross_entropy(torch.tensor(scores), torch.tensor(labels)))


def binary_cross_entropy(scores, labels):
    return float(F.binary_cross_entropy_with_logits(torch.tensor(scores), torch.tensor(labels).float()))


def evaluation(bench, model, data, **fields):
    spec = EvaluationSpec(model_id=bench.model_id(model), dataset_id=bench.dataset_id(data), **fields)
    return Evaluate(spec, bench.files, bench.scratch()).run()


ARGMAX = node("ArgMax", ["z"], ["at"], axis=1)
GUMBEL = [
    node("RandomUniformLike", ["z"], ["u"]),
    node("Log", ["u"], ["log_u"]),
    node("Neg", ["log_u"], ["exponential"]),
    node("Log", ["exponential"], ["gumbel"]),
    node("Sub", ["z", "gumbel"], ["noisy"]),
]
SOFTMAX = node("Softmax", ["z"], ["p"], axis=1)
ENCODER = {"keys_int64s": [0, 1, 2], "values_strings": NAMES.tolist(), "domain": "ai.onnx.ml"}
CHOICES = {
    "argmax": (policy([node("ArgMax", ["z"], ["Y"], axis=1)]), LABELS),
    "argmin": (policy([node("Neg", ["z"], ["cost"]), node("ArgMin", ["cost"], ["Y"], axis=-1, keepdims=0)]), LABELS),
    "top k": (policy([SOFTMAX, node("TopK", ["p", "k"], ["best", "Y"])], stored={"k": [2]}), LABELS),
    "as floats": (policy([ARGMAX, node("Cast", ["at"], ["Y"], to=1)], TensorProto.FLOAT), LABELS.astype(float)),
    "one hot": (policy([node("Hardmax", ["z"], ["Y"])], TensorProto.FLOAT), np.eye(3)[LABELS]),
    "from 1": (policy([ARGMAX, node("Add", ["at", "one"], ["Y"])], stored={"one": 1}), LABELS + 1),
    "table": (policy([ARGMAX, node("Gather", ["ids", "at"], ["Y"])], stored={"ids": [2, 1, 0]}), 2 - LABELS),
    "names": (policy([ARGMAX, node("LabelEncoder", ["at"], ["Y"], **ENCODER)], STRING), NAMES[LABELS]),
}
DRAWS = {
    "multinomial": [node("Multinomial", ["z"], ["Y"], dtype=INT64)],
    "log of softmax": [SOFTMAX, node("Log", ["p"], ["log_p"]), node("Multinomial", ["log_p"], ["Y"], dtype=INT64)],
    "gumbel": [*GUMBEL, node("ArgMax", ["noisy"], ["Y"], axis=1)],
    "epsilon-greedy": [
        node("RandomUniformLike", ["value"], ["u"]),
        node("Constant", [], ["epsilon"], value_float=0.02),
        node("Less", ["u", "epsilon"], ["explores"]),
        node("Cast", ["u"], ["other"], to=INT64),
        ARGMAX,
        node("Where", ["explores", "other", "at"], ["Y"]),
    ],
    "race": [*GUMBEL[:3], SOFTMAX, node("Div", ["p", "exponential"], ["q"]), node("ArgMax", ["q"], ["Y"], axis=1)],
}


@pytest.mark.parametrize(("model", "target"), CHOICES.values(), ids=CHOICES)
def test_labels_train_the_scores_behind_them_and_never_a_state_that_fits(bench, model, target):
    job = bench.train(model, {"X": X, "target": target}, **ADAM)

    assert job.result.before.loss == pytest.approx(cross_entropy(SCORES, LABELS), rel=1e-5)
    assert (job.spec.losses[0].output, job.result.trained_weights) == ("Y", ["A", "B"])
    given, wanted = (each.reshape(len(X), -1) for each in (predict(job.model, {"X": X}), target))
    assert job.result.after.accuracy == np.mean((given[:, : wanted.shape[1]] == wanted).all(axis=1)) > 0.9
    assert without_numbers(job.model) == without_numbers(model)
    assert CheckSpec(job.spec, bench.files, bench.scratch()).run().spec == job.spec
    assert "classes_guessed" not in job.warnings


@pytest.mark.parametrize("tail", DRAWS.values(), ids=DRAWS)
def test_a_drawn_label_is_scored_by_its_probability(bench, tail):
    data = {"X": X, "target": LABELS}
    job = bench.train(policy(tail), data, **ADAM)

    assert job.result.before.loss == pytest.approx(cross_entropy(SCORES, LABELS), rel=1e-5)
    assert np.mean(predict(job.model, data)[:, 0] == LABELS) > 0.8
    found = evaluation(bench, job.model, data, losses=[{"output": "Y"}])
    assert (found.scores.loss, found.warnings) == (pytest.approx(job.result.after.loss, rel=1e-5), [])


def test_a_straight_through_gumbel_softmax_is_scored_without_its_noise(bench):
    tail = [*GUMBEL, node("Softmax", ["noisy"], ["soft"]), node("Hardmax", ["soft"], ["hard"])]
    tail += [node("Sub", ["hard", "soft"], ["rest"]), node("Add", ["rest", "soft"], ["Y"])]

    found = evaluation(bench, policy(tail, TensorProto.FLOAT), {"X": X, "target": LABELS})

    assert found.scores.loss == pytest.approx(cross_entropy(SCORES, LABELS), rel=1e-5)


SIGMOID = node("Sigmoid", ["z"], ["p"])
THRESHOLDS = {
    "logits": ([node("Greater", ["z", "cut"], ["Y"])], 0, SCORES),
    "shifted": ([node("Less", ["cut", "z"], ["Y"])], 0.3, SCORES - np.float32(0.3)),
    "probabilities": ([SIGMOID, node("GreaterOrEqual", ["p", "cut"], ["Y"])], 0.5, SCORES),
    "below": ([SIGMOID, node("Less", ["p", "cut"], ["Y"])], 0.5, -SCORES),
    "not": ([node("Greater", ["z", "cut"], ["above"]), node("Not", ["above"], ["Y"])], 0, -SCORES),
    "rounded": ([SIGMOID, node("Round", ["p"], ["r"]), node("Cast", ["r"], ["Y"], to=BOOL)], 0, SCORES),
}


@pytest.mark.parametrize(("tail", "cut", "logits"), THRESHOLDS.values(), ids=THRESHOLDS)
def test_a_threshold_trains_with_binary_cross_entropy(bench, tail, cut, logits):
    data = {"X": X, "target": X[:, :3] > 0}
    job = bench.train(policy(tail, BOOL, {"cut": np.float32(cut)}), data, **ADAM)

    assert job.result.before.loss == pytest.approx(binary_cross_entropy(logits, data["target"]), rel=1e-5)
    assert job.result.after.accuracy == np.mean(predict(job.model, data) == data["target"]) > 0.9


def branching():
    """Two masked branches, of three and two actions, each drawn and also chosen outright."""
    tail = [node("MatMul", ["state", "C"], ["y"])]
    for name, start, end in (("z", 0, 3), ("y", 3, 5)):
        tail += [
            node("Slice", ["action_masks"], [f"{name}_allowed"], axes=[1], starts=[start], ends=[end]),
            node("Sub", [f"{name}_allowed", "one"], [f"{name}_blocked"]),
            node("Mul", [f"{name}_blocked", "huge"], [f"{name}_penalty"]),
            node("Add", [name, f"{name}_penalty"], [f"{name}_masked"]),
            node("Softmax", [f"{name}_masked"], [f"{name}_p"]),
            node("Log", [f"{name}_p"], [f"{name}_log"]),
            node("Multinomial", [f"{name}_log"], [f"{name}_drawn"], dtype=INT64),
            node("ArgMax", [f"{name}_p"], [f"{name}_best"], axis=1),
        ]
    tail += [
        node("Concat", ["z_drawn", "y_drawn"], ["Y"], axis=1),
        node("Concat", ["z_best", "y_best"], ["best"], axis=1),
    ]
    stored = {"C": random(4, 3, 2), "one": np.float32(1), "huge": np.float32(1e8)}
    model = policy(tail, stored=stored, inputs={"action_masks": ["N", 5]}, opset=9)
    model.graph.output.append(value("best", ["N", 2], INT64))
    masks = np.ones((len(X), 5), np.float32)
    masks[np.arange(0, len(X), 2), (LABELS[::2] + 1) % 3] = 0
    return model, {"X": X, "action_masks": masks, "target": np.stack([LABELS, X[:, 0] > 0], axis=1)}


@pytest.mark.parametrize("output", [None, "Y"])
def test_masked_branches_each_have_their_own_softmax(bench, mode, output):
    model, data = branching()
    job = bench.train(model, data, losses=[{"output": output}], compile=mode, **ADAM)

    first = cross_entropy(np.where(data["action_masks"][:, :3], SCORES, -np.inf), LABELS)
    second = cross_entropy(STATE @ random(4, 3, 2), data["target"][:, 1])
    assert job.result.before.loss == pytest.approx((first + second) / 2, rel=1e-5)
    assert job.spec.losses[0].output == (output or "best")
    assert job.result.after.accuracy == np.mean(predict(job.model, data, "best") == data["target"]) > 0.9


def test_each_branch_may_have_a_column(bench):
    model, data = branching()
    table = {"X": X, "action_masks": data["action_masks"], "move": LABELS, "fire": data["target"][:, 1]}

    assert evaluation(bench, model, table, target=["move", "fire"]).scores == evaluation(bench, model, data).scores


def test_labels_that_a_policy_cannot_give_are_refused(bench):
    model, data = branching()
    with pytest.raises(InvalidSpec, match="Nothing feeds the model's input 'action_masks'"):
        bench.check(model, {"X": X, "target": LABELS})
    data["target"][4, 0] = (LABELS[4] + 1) % 3
    with pytest.raises(InvalidSpec, match="row 5: the mask 'action_masks' forbids"):
        bench.check(model, data)
    data["target"][2, 1] = 2
    with pytest.raises(InvalidSpec, match="row 3: 2 is not a class of its branch"):
        bench.check(model, data)
    with pytest.raises(InvalidSpec, match="3 is not a class of this model"):
        bench.check(CHOICES["argmax"][0], {"X": X, "target": np.arange(len(X)) % 4})


def test_a_state_is_not_trained_in_place_of_a_label_whose_scores_cannot_be_found(bench):
    model = policy([ARGMAX, node("Mod", ["at", "three"], ["Y"])], stored={"three": 3})
    del model.graph.output[2]

    with pytest.raises(InvalidSpec, match="may be meant for the output 'Y'"):
        bench.check(model, {"X": X, "target": LABELS})


@pytest.mark.parametrize("target", [X[:, 0], np.linspace(0, 1, len(X)), np.arange(len(X))])
def test_numbers_beside_a_label_still_train_the_value(bench, target):
    model = policy([node("ArgMax", ["z"], ["Y"], axis=1)], stored={"B": random(2, 3, 2)})

    assert bench.check(model, {"X": X, "target": target}).spec.losses[0].output == "value"


def test_an_inner_tensor_takes_a_loss_and_its_classes_hold_for_the_label(bench):
    data = {"X": X, "target": NAMES[LABELS]}
    job = bench.train(CHOICES["argmax"][0], data, losses=[{"output": "z"}], classes=NAMES.tolist(), **ADAM)

    assert job.result.before.loss == pytest.approx(cross_entropy(SCORES, LABELS), rel=1e-5)
    assert json.loads({each.key: each.value for each in job.model.metadata_props}["onnxfit.classes"]) == {
        "z": NAMES.tolist()
    }
    again = evaluation(bench, job.model, data)
    assert (again.spec.losses[0].output, again.spec.classes, again.warnings) == ("Y", NAMES.tolist(), [])
    assert again.scores.accuracy == np.mean(NAMES[predict(job.model, data)[:, 0]] == data["target"]) > 0.9


def test_the_label_of_each_pixel_has_its_classes_where_the_argmax_says(bench):
    nodes = [node("Mul", ["X", "W"], ["z"]), node("ArgMax", ["z"], ["Y"], axis=2, keepdims=0)]
    model = model_of(nodes, {"X": ["N", 3, 3, 3]}, [value("Y", None, INT64)], {"W": random(1, 3, 3, 3)})
    x, labels = random(2, 20, 3, 3, 3), random(3, 20, 3, 3, 3).argmax(1)

    found = evaluation(bench, model, {"X": x, "target": labels})

    assert found.scores.loss == pytest.approx(cross_entropy((x * random(1, 3, 3, 3)).swapaxes(1, 2), labels), rel=1e-5)


def test_a_label_that_a_function_makes(bench):
    body = [node("Softmax", ["in"], ["p"]), node("ArgMax", ["p"], ["out"], axis=1)]
    model = policy([node("Choose", ["z"], ["Y"], domain="local")])
    model.functions.append(
        helper.make_function("local", "Choose", ["in"], ["out"], body, [helper.make_opsetid("", 17)])
    )
    model.opset_import.add(domain="local", version=1)

    job = bench.train(model, {"X": X, "target": LABELS}, **ADAM)

    assert job.result.before.loss == pytest.approx(cross_entropy(SCORES, LABELS), rel=1e-5)


def gaussian(with_mean):
    nodes = [
        node("MatMul", ["X", "A"], ["mu"]),
        node("Exp", ["log_sigma"], ["sigma"]),
        node("Shape", ["mu"], ["shape"]),
        node("ConstantOfShape", ["shape"], ["zeros"]),
        node("RandomNormalLike", ["zeros"], ["standard"]),
        node("Add", ["standard", "zeros"], ["draw"]),  # as torch exports a normal distribution
        node("Mul", ["draw", "sigma"], ["noise"]),
        node("Add", ["mu", "noise"], ["sum"]),
        node("Tanh", ["sum"], ["action"]),
        node("Tanh", ["mu"], ["unscaled"]),
        node("Constant", [], ["scale"], value=numpy_helper.from_array(np.float32(1))),
        node("Div", ["unscaled", "scale"], ["steady"]),
    ]
    outputs = dict.fromkeys(["action", "steady"][: 1 + with_mean], ("N", 3))
    return model_of(nodes, {"X": ["N", 4]}, outputs, {"A": STORED["A"], "log_sigma": random(5, 3)})


@pytest.mark.parametrize(
    ("with_mean", "named", "chosen"), [(1, None, "steady"), (1, "action", "action"), (0, None, "action")]
)
def test_a_sampled_action_trains_its_mean(bench, with_mean, named, chosen):
    target = np.tanh(X[:, :3])
    job = bench.train(gaussian(with_mean), {"X": X, "target": target}, losses=[{"output": named}], **ADAM)

    assert (job.spec.losses[0].output, job.result.trained_weights) == (chosen, ["A"])
    assert job.result.before.loss == pytest.approx(np.mean((STATE - target) ** 2), rel=1e-5)
    np.testing.assert_allclose(models.initializers(job.model)["A"], np.eye(4, 3), atol=0.05)
    assert CheckSpec(job.spec, bench.files, bench.scratch()).run().spec == job.spec


@pytest.mark.parametrize("fields", [{"keep_noise": True}, {"kind": "mse", "keep_noise": True}])
def test_the_draws_themselves_can_be_judged_as_older_resolved_specs_do(bench, fields):
    job = bench.train(gaussian(False), {"X": X, "target": STATE}, losses=[fields], **ADAM)

    assert job.result.before.loss > 0.1
    assert (models.initializers(job.model)["log_sigma"] < random(5, 3) - 1).all()


def test_noise_before_a_layer_is_part_of_the_model(bench):
    model = gaussian(False)
    model.graph.node.append(node("MatMul", ["action", "B"], ["decoded"]))
    model.graph.initializer.extend(model_of([], {}, {}, {"B": STORED["B"]}).graph.initializer)
    model.graph.output[0].name = "decoded"

    assert bench.train(model, {"X": X, "target": SCORES}, **ADAM).result.trained_weights == ["A", "log_sigma", "B"]
