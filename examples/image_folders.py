"""Fine-tunes an ImageNet ResNet-18 on images in a folder for each class."""

import argparse
import time
from pathlib import Path

import torch
from _service import service
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models import resnet18

MODEL = "timm/resnet18.a1_in1k"


def exported(size: int) -> bytes:
    network = resnet18().eval()  # timm names its weights as torchvision does
    network.load_state_dict(load_file(hf_hub_download(MODEL, "model.safetensors")))
    program = torch.onnx.export(
        network,
        (torch.zeros(2, 3, size, size),),
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        optimize=False,  # keeps BatchNorm apart from the convolutions, so that its statistics can follow the new data
        verbose=False,
    )
    return program.model_proto.SerializeToString()


def main(images: Path, size: int, epochs: int, out: Path) -> None:
    with service() as client:
        dataset = client.upload_dataset(images)
        print(f"Training {MODEL} on {dataset.rows:,} images, at {size} x {size} pixels.")
        model, started = client.upload_model(exported(size)), time.monotonic()
        fitted = client.fit(
            model,
            dataset,
            head={},
            preprocess={"image": {"kind": "image", "preset": "imagenet"}},
            validation={"fraction": 0.1},
            epochs=epochs,
        )
    fitted.save(out)

    for warning in fitted.warnings:
        print(f"Warning: {warning.detail}")
    print(f"  classes  {', '.join(map(str, fitted.job.spec.classes))}")
    print(f"  learning rate  {fitted.job.spec.optimizer.learning_rate}")
    print(f"  validation accuracy  {fitted.after['accuracy']:.4f}")
    print(f"  seconds  {time.monotonic() - started:.0f}")
    print(f"Wrote {out}. Its metadata entry onnxfit.preprocess says how to prepare images for it.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="the folder that holds those, or a zip or tar of it")
    parser.add_argument("--size", type=int, default=224, help="the side of the model's input; 64 suits a small CPU")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("resnet18.retrained.onnx"))
    main(**vars(parser.parse_args()))
