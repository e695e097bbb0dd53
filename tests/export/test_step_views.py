import numpy as np
import pytest

from onnxfit.export.refusal import NotExportable
from tests import models
from tests.models import node
from tests.text import tiny


def test_names_from_the_model_stay_text(bench, export):
    name = 'W"]\nimport os'
    layer = [node("MatMul", ["X", name], ["output"])]
    model = models.model_of(layer, {"X": ["N", 10]}, {"output": ["N", 1]}, {name: models.random(0, 10, 1)})
    spec = bench.check(model, models.regression(), optimizer={"kind": "adam"}).spec

    listing, dot = (export(spec, each).decode() for each in ("step.txt", "step.dot"))

    assert f"weight {name!r}" in listing
    assert "aten.copy_" in listing
    assert 'W\\"]' in dot
    assert "\nimport os" not in listing + dot


def test_a_step_that_cannot_be_traced_is_refused_with_the_node(bench, export):
    nodes = [
        node("ReduceMax", ["X"], ["largest"], keepdims=0),
        node("Greater", ["largest", "zero"], ["positive"]),
        node("If", ["positive"], ["chosen"], "choice", then_branch=branch("Relu"), else_branch=branch("Neg")),
        node("MatMul", ["chosen", "W"], ["output"]),
    ]
    stored = {"W": models.random(0, 10, 1), "zero": np.float32(0)}
    model = models.model_of(nodes, {"X": ["N", 10]}, {"output": ["N", 1]}, stored)
    spec = bench.check(model, models.regression(), optimizer={"kind": "adam"}).spec

    for name in ("step.txt", "loss.onnx"):
        with pytest.raises(NotExportable, match=r"'choice' \(If\)"):
            export(spec, name)


def branch(operator):
    return models.model_of([node(operator, ["X"], [operator])], {}, {operator: ["N", 10]}).graph


def test_the_optimized_step_lists_its_arguments_and_its_kernels(bench, export):
    source = export(bench.check(models.mlp(), models.regression()).spec, "step.optimized.txt").decode()

    assert "#   a0: weight 'W0'" in source
    assert (
        source.count(" = product(") == 8
    )  # for each of three layers: forward, and backward twice, but not to the input
    assert "torch.ops" not in source


@pytest.mark.parametrize("name", ["step.txt", "step.optimized.txt"])
def test_a_step_on_pairs_lists_the_inputs_of_both_texts(bench, export, name):
    tiny.give(bench, tokenizer=tiny.tokenizer().to_str())
    pairs = tiny.jsonl({"query": word, "passage": f"{word} w0"} for word in tiny.WORDS)

    listing = export(bench.check(tiny.encoder(), pairs).spec, name).decode()

    assert "input 'input_ids' of view 1" in listing
