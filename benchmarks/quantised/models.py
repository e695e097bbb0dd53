"""Published models, each as a float file and as a quantised one. They are kept in a folder, and made only once."""

import logging
import shutil
from pathlib import Path

import numpy as np

from benchmarks._real_models import DistilGPT2, MiniLM

SIDE = 64  # of ResNet-18's images


class SmolLM2(DistilGPT2):
    name, repository = "SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"

    def network(self):
        import torch
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.repository, dtype=torch.float32).eval()


def download(repository, name, folder):
    from huggingface_hub import hf_hub_download

    path = folder / f"{repository.rpartition('/')[2]}-{Path(name).name}"
    return path if path.exists() else Path(shutil.copyfile(hf_hub_download(repository, name), path))


def minilm(folder):
    """The publisher's own two files. The second has dynamic quantisation."""
    return [download(MiniLM.repository, f"onnx/{name}.onnx", folder) for name in ("model", "model_quantized")]


def resnet(folder):
    """timm's ResNet-18 with its ImageNet weights, and that in int8, calibrated on photographs."""
    floats, small = folder / "resnet18.onnx", folder / "resnet18-int8.onnx"
    if not small.exists():
        import timm
        import torch

        network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        names = {"input_names": ["image"], "output_names": ["logits"]}
        rows = ({0: torch.export.Dim.DYNAMIC},)
        example = (torch.zeros(2, 3, SIDE, SIDE),)
        torch.onnx.export(network, example, floats, dynamic_shapes=rows, external_data=False, verbose=False, **names)
        to_int8(floats, small, _photographs())
    return floats, small


def to_int8(source, target, images):
    """As onnxruntime's manual advises: QuantizeLinear and DequantizeLinear pairs, with a scale for each channel."""
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter(np.split(images, range(16, len(images), 16)))

        def get_next(self):
            return next(({"image": batch} for batch in self.batches), None)

    logging.disable(logging.WARNING)
    quantization.quantize_static(source, target, Images(), per_channel=True)
    logging.disable(logging.NOTSET)


def decoder(folder):
    """SmolLM2 with its cache, and that with every matrix and its table of tokens in 4 bits."""
    own = folder / "smollm2"
    floats, small = own / "model.onnx", folder / "smollm2-q4.onnx"
    if not small.exists():
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        own.mkdir(exist_ok=True)
        model = onnx.load(SmolLM2().export(own))
        _untie_last_layer(model)
        logging.disable(logging.INFO)
        quantiser = MatMulNBitsQuantizer(
            model, block_size=32, is_symmetric=True, op_types_to_quantize=("MatMul", "Gather")
        )
        quantiser.process()
        logging.disable(logging.NOTSET)
        onnx.save(quantiser.model.model, small)
    return floats, small


def _untie_last_layer(model):
    """The quantiser takes only a matrix that a MatMul reads directly."""
    from onnx import numpy_helper

    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "Transpose" and node.input[0] in stored]:
        matrix = numpy_helper.to_array(stored[node.input[0]]).T
        model.graph.initializer.append(numpy_helper.from_array(np.ascontiguousarray(matrix), node.output[0]))
        model.graph.node.remove(node)


def standardised(pixels):
    """From [rows, height, width, 3] in 0 to 255, to what ResNet-18 takes."""
    scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def _photographs():
    """Crops of scikit-learn's two sample photographs."""
    from sklearn.datasets import load_sample_images

    random, crops = np.random.default_rng(0), []
    for image in load_sample_images().images:
        small = image[::2, ::2]
        corners = random.integers(0, np.array(small.shape[:2]) - SIDE, (64, 2))
        crops += [small[top : top + SIDE, left : left + SIDE] for top, left in corners]
    return standardised(np.array(crops))
