"""An upload reads no file but its own. Linux reports each time that anything, in any library, opens the canary."""

import ctypes
import io
import json
import os
import stat
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper

from onnxfit.errors import InvalidInput, InvalidModel, TooLarge
from onnxfit.schemas.tasks import DrawModel, InspectModel, InspectTokenizer
from tests import models
from tests.graph.safety.model_samples import DATA, function, parsed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the canary is watched with inotify")
SECRET, OWN = np.float32([13, 17]).tobytes(), np.float32([2, 3]).tobytes()
_IN_OPEN = 0x20


@pytest.fixture
def canary(tmp_path):
    """The test fails if the file is opened."""
    (path := tmp_path / "canary").write_bytes(SECRET)
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:  # noqa: PTH123
        assert libc.inotify_add_watch(events.fileno(), bytes(path), _IN_OPEN) > 0
        yield path
        assert not events.read(4096), "the canary was opened"
        assert path.read_bytes() == SECRET
        assert events.read(4096), "the watch does not work"


def external(location, name="far", dims=(2,), **entries):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=dims, data_location=TensorProto.EXTERNAL)
    for key, value in ({"location": location} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def with_bias(tensor):
    model = parsed("h = MatMul(X, W) y = Add(h, far)")
    model.graph.initializer.append(tensor)
    return model


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def side_file(bench, content=OWN):
    (path := bench.scratch() / "part").write_bytes(content)
    return path


def routes_to_tensors(kind, seen=()):
    """From ONNX's own schema: each chain of fields that leads to a tensor, and takes no field twice."""
    for field in kind.fields:
        if field.message_type is TensorProto.DESCRIPTOR:
            yield (field,)
        elif field.message_type and field not in seen:
            yield from ((field, *rest) for rest in routes_to_tensors(field.message_type, (*seen, field)))


def test_external_data_is_found_wherever_the_format_has_a_tensor(bench, canary):
    routes = list(routes_to_tensors(onnx.ModelProto.DESCRIPTOR))
    assert {"training_info", "attribute_proto", "graphs", "sparse_tensors"} <= {f.name for r in routes for f in r}
    for route in routes:
        message = model = parsed("y = MatMul(X, W)")
        for field in route:
            message = getattr(message, field.name).add() if field.is_repeated else getattr(message, field.name)
            if isinstance(message, onnx.NodeProto):
                message.op_type = "Holder"
        message.CopyFrom(external(canary))

        with pytest.raises(InvalidModel) as refusal:
            bench.inspect(model)
        assert refusal.value.code == "missing_external_data", [field.name for field in route]


@pytest.mark.parametrize(
    "location", ["{}", "../canary", "../../canary", "..\\..\\canary", "a/../../../canary", "file://{}", "C:\\canary"]
)
def test_a_location_only_ever_names_an_uploaded_part(bench, canary, monkeypatch, location):
    monkeypatch.chdir(bench.scratch())
    model = with_bias(external(location.format(canary), basepath=canary.parent))
    with pytest.raises(InvalidModel, match="external_data"):
        bench.inspect(model)

    stored = bench.inspect(model, {"canary": side_file(bench)}).path
    assert models.initializers(onnx.load(stored))["far"].tobytes() == OWN
    assert b"canary" not in stored.read_bytes()


@pytest.mark.parametrize(
    "location", ["", ".", "..", "/", "{}\0", "{}\0/data2", "*/_ORT_MEM_ADDR_/*", "x" * 5000], ids=range(8)
)
def test_a_location_that_names_no_part_is_refused(bench, canary, location):
    with pytest.raises(InvalidModel, match="external_data"):
        bench.inspect(with_bias(external(location.format(canary))), {"data": side_file(bench)})


@pytest.mark.parametrize(
    "entries", [{"offset": -8}, {"offset": 1}, {"offset": 2**70}, {"offset": "x"}, {"length": -1}, {"length": 2**50}]
)
def test_a_span_outside_its_part_is_refused(bench, entries):
    with pytest.raises(InvalidModel, match="'far'"):
        bench.inspect(with_bias(external("data", **entries)), {"data": side_file(bench)})


def test_a_location_on_a_tensor_that_is_not_external_is_never_followed(bench, canary):
    tensor = external(canary)
    tensor.data_location, tensor.raw_data = TensorProto.DEFAULT, OWN

    job = bench.train(with_bias(tensor), DATA, epochs=1, freeze=["far"], optimizer={"learning_rate": 0.01})
    assert models.initializers(job.model)["far"].tobytes() == OWN


def test_a_zips_members_are_only_bytes_whatever_their_names_and_kinds(bench, canary):
    link = zipfile.ZipInfo("data")
    link.create_system, link.external_attr = 3, (stat.S_IFLNK | 0o777) << 16
    members = {"../m.onnx": with_bias(external("data")).SerializeToString(), link: str(canary)}
    members |= dict.fromkeys([str(canary), "../canary", "../../canary", "../../new", "..\\..\\new"], b"overwritten")

    stored = bench.inspect(zipped(members)).path

    assert models.initializers(onnx.load(stored))["far"].tobytes() == bytes(canary)[:8]
    assert not [path for path in canary.parent.rglob("*") if path.is_symlink() or "new" in path.name]


def test_a_zip_may_not_unpack_without_bounds(bench):
    members = {"m.onnx": models.mlp().SerializeToString()}
    with pytest.raises(TooLarge, match="100 times"):
        bench.inspect(zipped(members | {"zeros": bytes(2**26)}))
    with pytest.raises(TooLarge, match="ONNXFIT_MAX_UNPACKED_SIZE"):
        InspectModel(side_file(bench, zipped(members)), {}, bench.scratch(), most_bytes=100).run()
    with pytest.raises(InvalidInput, match="Deflate"):
        bench.inspect(zipped(members, zipfile.ZIP_BZIP2))


def test_many_tensors_on_one_span_do_not_fill_the_disk(bench):
    model = models.mlp()
    model.graph.initializer.extend(external("data", f"copy{at}", [2**18]) for at in range(2000))

    with pytest.raises(TooLarge, match="external data"):
        bench.inspect(model, {"data": side_file(bench, bytes(2**20))})


def test_options_for_onnxruntime_in_the_metadata_are_ignored(bench, canary, monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    monkeypatch.chdir(folder := bench.scratch())
    model, options = parsed("y = MatMul(X, W)"), {"enable_profiling": 1, "optimized_model_filepath": str(canary)}
    helper.set_model_props(model, {"ort_config": json.dumps({"session_options": options})})

    assert bench.check(model, DATA).spec.losses[0].output == "y"
    assert not list(folder.iterdir())


def test_nodes_that_would_load_code_or_a_locale_from_a_path_are_refused(bench, canary):
    by_reference = helper.make_node("StringNormalizer", ["x"], ["other"])
    by_reference.attribute.add(name="locale", type=AttributeProto.STRING, ref_attr_name="given")
    for node in (
        helper.make_node("EPContext", ["x"], ["other"], domain="com.microsoft", ep_cache_context=str(canary)),
        helper.make_node("StringNormalizer", ["x"], ["other"], locale=str(canary)),
        by_reference,
    ):
        model = parsed("h = f.A(X) y = MatMul(h, W)", function("A", "z = Relu(x)"))
        model.functions[0].node.append(node)
        with pytest.raises(InvalidModel, match=node.op_type) as refusal:
            bench.inspect(model)
        assert refusal.value.code == "unsafe_model"


@pytest.mark.parametrize(("domain", "operator"), [("ai.onnx.contrib", "PyOp"), ("os", "system"), ("{}", "{}")])
def test_a_foreign_operator_is_only_a_name(bench, canary, domain, operator):
    model = parsed("h = Relu(X) y = MatMul(h, W)")
    node = model.graph.node[0]
    node.domain, node.op_type = domain.format(canary), operator.format(canary)
    node.attribute.append(helper.make_attribute("module", str(canary)))
    model.opset_import.append(helper.make_opsetid(node.domain, 1))

    stored = bench.inspect(model)

    assert [each.code for each in stored.description.problems] == ["unsupported_operator"]
    assert node.op_type in DrawModel(stored.path, "text", bench.scratch()).run().read_text()
    with pytest.raises(InvalidInput):
        bench.check(model, DATA)


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "WordLevel", "Unigram"])
def test_a_tokenizer_cannot_name_a_file_for_its_vocabulary(bench, canary, kind):
    paths = dict.fromkeys(["vocab", "merges", "files", "vocab_file"], str(canary))
    file = side_file(bench, json.dumps({"version": "1.0", "model": {"type": kind, **paths}}).encode())

    with pytest.raises(InvalidInput, match="tokenizer"):
        InspectTokenizer(file).run()


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAA"}},
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}},
        {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": ["a b"], "continuing_subword_prefix": "###"}},
    ],
)
def test_a_tokenizer_on_which_its_library_panics_is_refused(bench, change):
    saved = {"version": "1.0", "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}} | change

    with pytest.raises(InvalidInput, match="tokenizer"):
        InspectTokenizer(side_file(bench, json.dumps(saved).encode())).run()
