"""Each workload's network in torch, its data, and the ONNX file with the same weights."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks import _real_models


class Network(nn.Module):
    """`forward` takes the columns of `data`, less the target, by name."""

    def data(self, rows, random):
        raise NotImplementedError

    def export(self, folder):
        return self._export(folder, rows=2, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))

    def _export(self, folder, rows, **options):
        (name, column), _ = self.data(rows, np.random.default_rng(0)).items()
        path = folder / "model.onnx"
        options |= {"input_names": [name], "output_names": ["output"], "external_data": False, "verbose": False}
        torch.onnx.export(self, (torch.from_numpy(column),), path, **options)
        return path


def _learnable_labels(features, random):
    """One of ten classes for each row, by a hidden linear rule."""
    flat = features.reshape(len(features), -1)
    return ((flat - flat.mean()) @ random.standard_normal((flat.shape[1], 10), np.float32)).argmax(axis=1)


class Mlp(Network):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 1))

    def forward(self, x):
        return self.layers(x)

    def data(self, rows, random):
        x = random.standard_normal((rows, 10), np.float32)
        return {"x": x, "target": x @ random.random((10, 1), np.float32) + 2}


class Mnist(Network):
    """The data is synthetic, of MNIST's size."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(784, 10)

    def forward(self, x):
        return self.layer(x)

    def data(self, rows, random):
        x = random.random((rows, 784), np.float32)
        return {"x": x, "target": _learnable_labels(x, random)}


class MiniLM(Network):
    """transformers' module, with the published weights that the published ONNX file was made from."""

    def __init__(self):
        from transformers import BertModel

        super().__init__()
        self.encoder = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)

    def forward(self, **inputs):
        return self.encoder(**inputs).last_hidden_state

    def data(self, rows, random):
        return _real_models.MiniLM().data(rows, tokens=64)

    def export(self, folder):
        return _real_models.MiniLM().export(folder)


class Bert(MiniLM):
    """MiniLM's shapes with random weights, from torch's exporter, for a machine that can download nothing."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        Network.__init__(self)
        config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
        self.encoder = BertModel(config, add_pooling_layer=False)
        for weight in self.parameters():  # an exporter merges or drops the ones and zeros of fresh layers
            weight.data += 0.02 * torch.randn_like(weight)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return super().forward(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)

    def export(self, folder):
        inputs = {name: torch.from_numpy(column) for name, column in self.data(2, None).items() if name != "target"}
        free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        options = {"input_names": list(inputs), "output_names": ["output"], "external_data": False, "verbose": False}
        path = folder / "model.onnx"
        torch.onnx.export(self, tuple(inputs.values()), path, dynamic_shapes=(free,) * len(inputs), **options)
        return path


class ResNet(Network):
    """Exporters fold BatchNorm into the convolutions. So does this module, to train the same weights as the file."""

    def __init__(self):
        super().__init__()
        self.resnet = _real_models.ResNet18().network()
        for parent in list(self.resnet.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                if isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                    setattr(parent, norm_name, nn.Identity())

    def forward(self, image):
        return self.resnet(image)

    def data(self, rows, random):
        return _real_models.ResNet18().data(rows, pixels=112)


class Table(Network):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1_000_000, 64, sparse=True)

    def forward(self, ids):
        return self.table(ids)

    def data(self, rows, random):
        ids = random.integers(self.table.num_embeddings, size=rows)
        return {"ids": ids, "target": random.standard_normal((rows, 64), np.float32)}


class Lstm(Network):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 128, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])

    def data(self, rows, random):
        x = random.standard_normal((rows, 32, 32), np.float32)
        return {"x": x, "target": _learnable_labels(x[:, -2:], random)}


class Baked(Network):
    """The module takes any batch. Its file takes one row, and has a Reshape to [1, 1568]."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.head = nn.Linear(32 * 7 * 7, 10)

    def forward(self, x):
        for conv in (self.first, self.second):
            x = functional.max_pool2d(conv(x).relu(), 2)
        return self.head(x.flatten(1))

    def data(self, rows, random):
        patterns, target = random.standard_normal((10, 1, 28, 28), np.float32), random.integers(10, size=rows)
        return {"x": 0.2 * patterns[target] + random.standard_normal((rows, 1, 28, 28), np.float32), "target": target}

    def export(self, folder):
        return self._export(folder, rows=1)


_NETWORKS = {
    "mlp": Mlp,
    "mnist": Mnist,
    "minilm": MiniLM,
    "bert": Bert,
    "resnet": ResNet,
    "resnet-bf16": ResNet,
    "sparse": Table,
    "lstm": Lstm,
    "baked": Baked,
}
LOSSES = {"mse": functional.mse_loss, "cross_entropy": functional.cross_entropy}


def build(name):
    """With the same weights every time, and no dropout, which the files do not have either."""
    torch.manual_seed(0)
    network = _NETWORKS[name]().eval()
    for module in network.modules():
        if isinstance(module, nn.RNNBase):
            module.train()  # cuDNN has no backward pass in evaluation mode
    return network
