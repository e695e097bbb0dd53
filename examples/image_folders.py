"""Fine-tunes an ImageNet ResNet-18 on a zip or tar of images that has a folder for each class."""

import argparse
import sys
import time
from pathlib import Path

import torch
from _service import ServiceError, finish, service, submit, upload_dataset_file, upload_model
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
        dataset = upload_dataset_file(client, images)
        print(f"Training {MODEL} on {dataset['rows']:,} images, at {size} x {size} pixels.")
        model, started = upload_model(client, exported(size)), time.monotonic()
        job_id = submit(
            client,
            model["id"],
            dataset["id"],
            head={},
            preprocess={"image": {"kind": "image", "preset": "imagenet"}},
            validation={"fraction": 0.1},
            epochs=epochs,
            compile="off",
        )
        job, retrained = finish(client, job_id)
    out.write_bytes(retrained)

    for warning in (*dataset["warnings"], *job["warnings"]):
        print(f"Warning: {warning['detail']}")
    print(f"  classes  {', '.join(map(str, job['spec']['classes']))}")
    print(f"  learning rate  {job['spec']['optimizer']['learning_rate']}")
    print(f"  validation accuracy  {job['result']['after']['accuracy']:.4f}")
    print(f"  seconds  {time.monotonic() - started:.0f}")
    print(f"Wrote {out}. Its metadata entry onnxfit.preprocess says how to prepare images for it.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="the zip or tar")
    parser.add_argument("--size", type=int, default=224, help="the side of the model's input; 64 suits a small CPU")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("resnet18.retrained.onnx"))
    arguments = parser.parse_args()
    if not arguments.images.is_file():
        parser.error(f"{arguments.images} is no file")
    try:
        main(**vars(arguments))
    except ServiceError as error:
        sys.exit(str(error))
