"""Names from a model or a table never become code, markup, a formula or a path."""

import ast
import csv
import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from onnxfit.api.jobs.curves.table import curves_csv
from onnxfit.errors import InvalidModel, OnnxfitError
from onnxfit.export.step_views import TracedStep
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.values import CPU
from onnxfit.schemas.tasks import DrawModel, ExportGraph, Predict, ReadDataset
from onnxfit.training.compiling import graph_pickle
from onnxfit.training.objective.module import build_module
from onnxfit.training.step.step import Step
from tests import jobs
from tests.graph.safety.model_samples import DATA, function, loop, parsed

MARK = "MARKED"  # in every name, so that any trace of one shows
AWKWARD = {
    "quotes": f'{MARK}"\'\'\'"""]; {MARK} -> x [a="',
    "newlines": f"{MARK}\r\nimport {MARK}\n#include <{MARK}>\u2028{MARK}\x0c",
    "comments": f"*/ {MARK}(); /* // \\",
    "markup": f"</text><script>{MARK}()</script>]]>&amp;<!--",
    "paths": f"/../../{MARK}/..\\{MARK}",
    "controls": f"{MARK}\0\x1b[2J\x7f\ufffe\u202e",
    "formulas": f"={MARK}(1),+{MARK};@{MARK}\t-1 {{0}} %s $(x)",
    "long": MARK * 20_000,
}
ALL_AT_ONCE = "".join(AWKWARD.values())[:2000]
_STRING = r'"(?:[^"\\\n]|\\.)*"'
awkward = pytest.mark.parametrize("text", AWKWARD.values(), ids=AWKWARD)


def named(text):
    """A model with `text` in every name that is the user's to choose, and its data."""
    inner = function("A", "z = LeakyRelu <alpha: float = @slope> (x)", "<slope>")
    model = parsed(loop("h", "X", 2, "MatMul({0}, V)") + "a = f.A <slope = 0.3> (h) y = MatMul(a, W)", inner)
    helper.set_model_props(model, {text: text})
    model.graph.doc_string = model.producer_name = text
    pending = [model]
    for number, message in enumerate(pending):
        if isinstance(message, onnx.NodeProto):
            message.name = f"node{number}"
        for field, held in message.ListFields():
            own = field.name in ("name", "input", "output", "dim_param", "ref_attr_name", "attribute")
            if field.message_type:
                pending += held if field.is_repeated else [held]
            elif (own and not isinstance(message, onnx.AttributeProto)) or held in ("slope", "A", "f"):
                setattr(message, field.name, held + text) if not field.is_repeated else _extend(held, text)
    return model, {"X" + text: DATA["X"], "target": DATA["target"]}


def _extend(names, text):
    names[:] = [name + text for name in names]


def checked(bench, text):
    """The model and its spec. The columns have such names too, and come as JSON, which can hold any."""
    model, _ = named(text)
    rows = zip(DATA["X"].tolist(), DATA["target"].tolist(), strict=True)
    text = text.replace("\0", "")[:200]  # tables refuse more
    table = json.dumps([{f"x{text}x": x, f"t{text}t": target} for x, target in rows]).encode()
    (path := bench.scratch() / "table").write_bytes(table)
    read = ReadDataset(path, "table.json", bench.scratch()).run()
    bench.files["data_named"] = read.path
    target = read.description.columns[1].name
    assert MARK in target
    return model, bench.check(model, DATA, dataset_id="data_named", target=target, batch_size=3, validation=None).spec


def traced(bench, spec):
    plan = make_plan(spec, bench.files, bench.scratch())
    return TracedStep(plan, Step(plan, build_module(plan, CPU)))


def exported(bench, spec, name):
    threads = torch.get_num_threads()
    try:
        return ExportGraph(name, spec, bench.files, 1, bench.cache_dir, 2**30, bench.scratch()).run().read_bytes()
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)


def assert_is_inert_dot(text):
    assert MARK in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert MARK not in re.sub(_STRING, "", text)
    assert max(len(each.encode()) for each in re.findall(_STRING, text)) < 16_000


@awkward
def test_names_stay_text_in_a_models_drawings(bench, text):
    model, _ = named(text)
    node = model.graph.node.add(op_type=text, domain=text, overload=text, input=["X" + text], output=["more"])
    node.attribute.extend([helper.make_attribute(text, text), helper.make_attribute("bytes", b"\xff\xfe\0")])
    model.opset_import.append(helper.make_opsetid(text, 1))
    path = bench.inspect(model).path
    listing, dot, svg = (
        DrawModel(path, each, bench.scratch()).run().read_bytes().decode() for each in ("text", "dot", "svg")
    )

    assert all(line.isprintable() for line in listing.split("\n"))
    assert_is_inert_dot(dot)
    elements = list(ElementTree.fromstring(svg).iter())
    assert {each.tag.partition("}")[2] for each in elements} == {"svg", "title", "g", "rect", "path", "text"}
    assert MARK not in str([each.attrib for each in elements])
    assert any(MARK in (each.text or "") for each in elements)


def test_the_compiler_is_given_no_name(bench):
    plain, step = (traced(bench, checked(bench, text)[1]) for text in (MARK, ALL_AT_ONCE))

    assert step.trace.graph.code == plain.trace.graph.code
    assert step.trace.key == plain.trace.key  # which names the file in the cache
    assert MARK.lower().encode() not in graph_pickle.dumps(step.trace.graph).lower()
    assert MARK in step.listing()
    assert MARK not in ast.dump(ast.parse(step.listing()))  # so it is in comments only
    assert_is_inert_dot(step.dot())


def test_an_attributes_text_reaches_no_traced_code(bench):
    """An equation is the one text that an operator hands on to torch."""
    model = parsed('y = Einsum <equation = "ab,bc->ac"> (X, W)')
    assert "ab,bc" not in traced(bench, bench.check(model, DATA).spec).trace.graph.code

    model.graph.node[0].attribute[0].s += ALL_AT_ONCE.encode()
    with pytest.raises(OnnxfitError) as refusal:
        bench.check(model, DATA)
    assert refusal.value.status == 422


@pytest.mark.parametrize("compile", ["off", "on"])
def test_a_job_keeps_its_names_and_puts_none_in_a_path_a_formula_or_a_source(bench, compile):
    model, spec = checked(bench, ALL_AT_ONCE)
    job = bench.attempt(jobs.Job(spec.model_copy(update={"compile": compile}), {}))

    assert job.result.improved
    assert jobs.without_numbers(job.model) == jobs.without_numbers(model)
    assert not [path for folder in (bench.folder, bench.cache_dir) for path in folder.rglob(f"*{MARK}*")]
    for delimiter in ",;\t":
        (header,) = csv.reader(
            io.StringIO(b"".join(curves_csv(dict.fromkeys(job.curves, ()))).decode()), delimiter=delimiter
        )
        assert not [cell for cell in header if cell.lstrip(' "').startswith(("=", "+", "-", "@"))]
    if compile == "on":
        assert job.progress.compiled
        source = exported(bench, job.spec, "step.optimized.txt").decode()
        code = [line for line in source.splitlines() if not line.startswith("#")]
        assert "product(" in str(code)
        assert MARK not in str(code)


@pytest.mark.slow
def test_an_exported_graph_keeps_its_names(bench):
    _, spec = checked(bench, ALL_AT_ONCE)

    gradients = onnx.ModelProto.FromString(exported(bench, spec, "gradient.onnx"))

    assert f"W{ALL_AT_ONCE}_grad" in {each.name for each in gradients.graph.output}


@awkward
def test_predict_answers_under_the_outputs_name(bench, text):
    model, data = named(text)
    (request := bench.scratch() / "request").write_text(json.dumps({"inputs": {"X" + text: DATA["X"].tolist()}}))

    answer = json.loads(Predict(bench.inspect(model).path, request, 2**20, bench.scratch()).run().read_bytes())

    np.testing.assert_allclose(answer["outputs"]["y" + text], jobs.predict(model, data), rtol=1e-6)


def test_text_that_is_not_utf8_is_refused_or_else_never_used(bench):
    content = named(MARK)[0].SerializeToString()
    places, accepted = [found.start() for found in re.finditer(MARK.encode(), content)], 0
    for at in places:
        try:
            stored = bench.inspect(content[:at] + b"\xff" + content[at + 1 :])
        except InvalidModel as refusal:
            assert "UTF-8" in refusal.detail  # noqa: PT017
            continue
        accepted += 1
        assert bench.check(stored.path, {"X" + MARK: DATA["X"], "target": DATA["target"]}).spec.model_dump_json()
        assert MARK in DrawModel(stored.path, "text", bench.scratch()).run().read_text()
    assert accepted <= 4 < len(places)  # the producer, the doc string, and the metadata's key and value
