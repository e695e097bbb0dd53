"""Real networks, each as an ONNX file and in torch, for the benchmarks and `tests/end_to_end/real_models/`.

Packages are imported where they are used: those of the `slow` extra may be absent, and a process whose memory is
measured must load only what it needs.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


class MiniLM:
    """A published ONNX file. Its twin in torch has the same shapes, with random weights."""

    name, loss, output = "all-MiniLM-L6-v2", "mse", "last_hidden_state"
    repository = "Xenova/all-MiniLM-L6-v2"
    batch, size = 16, 64

    def network(self):
        from transformers import BertConfig, BertModel

        return BertModel(BertConfig.from_pretrained(self.repository), add_pooling_layer=False).eval()

    def export(self, folder):
        from huggingface_hub import hf_hub_download

        return Path(shutil.copyfile(hf_hub_download(self.repository, "onnx/model.onnx"), folder / "model.onnx"))

    def data(self, rows, tokens):
        random = np.random.default_rng(0)
        ids = random.integers(1000, 30000, (rows, tokens))
        mask = np.ones_like(ids)
        mask[::2, -2:] = 0
        target = random.normal(0, 0.1, (rows, tokens, 384)).astype(np.float32)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2, "target": target}

    def torch_loss(self, network, target, **inputs):
        return functional.mse_loss(network(**inputs).last_hidden_state, target)


class ResNet18:
    """torchvision's network with random weights, from torch's default exporter."""

    name, loss, output = "ResNet-18", "cross_entropy", "logits"
    batch, size = 16, 112

    def network(self):
        from torchvision.models import resnet18

        torch.manual_seed(0)
        network = resnet18().eval()
        # An exporter merges or drops the ones and zeros of fresh layers, which no trained network has.
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                for tensor, mean in (
                    (layer.weight, 1),
                    (layer.bias, 0),
                    (layer.running_var, 1),
                    (layer.running_mean, 0),
                ):
                    torch.nn.init.normal_(tensor, mean, 0.1)
        return network

    def export(self, folder):
        free = torch.export.Dim.DYNAMIC
        torch.onnx.export(
            self.network(),
            (torch.zeros(2, 3, self.size, self.size),),
            path := folder / "model.onnx",
            input_names=["image"],
            output_names=[self.output],
            dynamic_shapes=({0: free, 2: free, 3: free},),
            verbose=False,
        )
        return path

    def data(self, rows, pixels):
        random = np.random.default_rng(0)
        images = random.standard_normal((rows, 3, pixels, pixels), np.float32)
        return {"image": images, "target": random.integers(0, 10, rows)}

    def torch_loss(self, network, target, image):
        return functional.cross_entropy(network(image), target)


class DistilGPT2:
    """The published weights, exported for generation: with a cache and positions among the inputs."""

    name, loss, output = "distilgpt2", "cross_entropy", "logits"
    repository = "distilbert/distilgpt2"
    batch, size = 4, 64

    def network(self):
        from transformers import GPT2LMHeadModel

        return GPT2LMHeadModel.from_pretrained(self.repository).eval()

    def export(self, folder):
        network = self.network()
        config, rows, past, new = network.config, 2, 5, 3
        slots = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        cache = [torch.zeros(rows, heads, past, config.hidden_size // config.num_attention_heads) for _ in slots]
        ids, mask = (torch.ones(rows, length, dtype=torch.int64) for length in (new, past + new))
        positions = torch.arange(past, past + new).repeat(rows, 1)
        tokens = {0: "batch_size", 1: "sequence_length"}
        earlier = [{0: "batch_size", 2: "past_sequence_length"}] * len(slots)
        torch.onnx.export(
            _WithCache(network).eval(),
            (ids, mask, positions, cache),
            path := folder / "model.onnx",
            input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{s}" for s in slots)],
            output_names=[self.output, *(f"present.{slot}" for slot in slots)],
            dynamic_shapes=(tokens, {0: "batch_size", 1: "total_sequence_length"}, tokens, earlier),
            verbose=False,
        )
        return path

    def data(self, rows, tokens):
        text = np.random.default_rng(0).integers(0, 50000, (rows, tokens + 1))
        ids, following = text[:, :-1].copy(), text[:, 1:].copy()
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "target": following}

    def torch_loss(self, network, target, **inputs):
        return functional.cross_entropy(network(**inputs, use_cache=False).logits.flatten(0, 1), target.flatten())


class GPT2(DistilGPT2):
    """The same with twice the layers, in 500 MB."""

    name, repository = "gpt2", "openai-community/gpt2"


class _WithCache(torch.nn.Module):
    """A decoder whose cache goes in and comes out as plain tensors."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, input_ids, attention_mask, position_ids, past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        found = self.decoder(input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache)
        return found.logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


MODELS = {model.name: model for model in (MiniLM(), ResNet18(), DistilGPT2())}
