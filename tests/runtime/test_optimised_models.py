"""What onnxruntime's optimizers really write, from small torch exports."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_by_fusion
from torch import nn

from onnxfit.graph.lowering import lower
from onnxfit.runtime.module import OnnxModule
from tests.runtime.ops.forms.one_node import assert_same, floats, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
WIDTH, HEADS = 16, 2


class Encoder(nn.Module):
    """One layer, written as BERT's are, since that is the pattern that the optimizers look for."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.segments = (nn.Embedding(rows, WIDTH) for rows in (11, 8, 2))
        self.query, self.key, self.value, self.out, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.register_buffer("positions", torch.arange(8)[None])
        for each in self.norms.parameters():
            nn.init.normal_(each)  # equal weights would be exported as one

    def forward(self, ids, segments, mask):
        x = self.norms[0](self.words(ids) + self.segments(segments) + self.places(self.positions[:, : ids.shape[1]]))
        query, key, value = (
            layer(x).view(*x.shape[:2], HEADS, WIDTH // HEADS).permute(0, 2, 1, 3)
            for layer in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(-1, -2) / (WIDTH // HEADS) ** 0.5 + (1.0 - mask[:, None, None].float()) * -1e4
        attended = (scores.softmax(-1) @ value).permute(0, 2, 1, 3).reshape(*x.shape[:2], WIDTH)
        x = self.norms[1](self.out(attended) + x)
        return self.norms[2](self.down(nn.functional.gelu(self.up(x))) + x)


def exported(module, feeds):
    file, axes = io.BytesIO(), {name: {0: "rows", 1: "second"} for name in feeds}
    arguments = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(
        module, arguments, file, input_names=list(feeds), dynamic_axes=axes, opset_version=17, dynamo=False
    )
    return onnx.load_from_string(file.getvalue())


def with_extended_fusions(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return onnx.load(folder / "optimised.onnx")


def assert_runs_with_gradients(model, feeds, fusions):
    assert fusions <= {node.op_type for node in model.graph.node if node.domain == "com.microsoft"}
    program = lower(model).pruned([model.graph.output[0].name])
    weights = [name for name, each in program.stored.items() if each.read().dtype.kind == "f" and each.read().size > 1]
    module = OnnxModule(program, trained=weights)
    (output,) = module({name: torch.from_numpy(each) for name, each in feeds.items()}).values()
    assert_same(output.detach().numpy(), run_onnxruntime(model, feeds)[0])
    for gradient in torch.autograd.grad(output.square().sum(), list(module.parameters())):
        assert gradient.isfinite().all()
        assert gradient.any()


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    ids = np.arange(10).reshape(2, 5)
    feeds = {"input_ids": ids, "segment_ids": ids % 2, "attention_mask": np.int64(ids < 8)}
    return exported(Encoder(), feeds).SerializeToString(), feeds


@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_encoder_from_the_transformer_optimizer_matches_and_has_gradients(encoder, attention):
    options = FusionOptions("bert")
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    optimised = optimize_by_fusion(onnx.load_from_string(encoder[0]), "bert", HEADS, WIDTH, options)
    optimised.topological_sort()
    fusions = {attention, "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"}
    assert_runs_with_gradients(optimised.model, encoder[1], fusions)


def test_encoder_from_the_graph_optimizer_matches_and_has_gradients(encoder, tmp_path):
    model = with_extended_fusions(onnx.load_from_string(encoder[0]), tmp_path)
    assert_runs_with_gradients(model, encoder[1], {"BiasGelu"})


def test_convolutional_network_from_the_graph_optimizer_matches_and_has_gradients(tmp_path):
    torch.manual_seed(0)
    activations = [nn.ReLU6(), nn.LeakyReLU(0.2), nn.Hardsigmoid(), nn.SiLU()]
    layers = [layer for each in activations for layer in (nn.Conv2d(3, 3, 3, padding=1), each)] + [nn.Flatten()]
    layers += [layer for each in (nn.ELU(), nn.SELU(), nn.Softplus(), nn.Tanh()) for layer in (nn.Linear(48, 48), each)]
    feeds = {"x": floats(2, 3, 4, 4)}
    model = with_extended_fusions(exported(nn.Sequential(*layers, nn.Linear(48, 2)), feeds), tmp_path)
    assert_runs_with_gradients(model, feeds, {"FusedConv", "FusedGemm", "QuickGelu"})
