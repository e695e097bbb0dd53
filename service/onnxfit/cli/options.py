"""The arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(name: str, metavar: str, help: str, *short: str, default: str = "") -> Any:
    """Declare an option. `default` is only text for the help, and does not set a value."""
    return typer.Option(*short, name, metavar=metavar, help=f"{help} Default: {default}." if default else help)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
DataDir = Annotated[
    Path | None, option("--data-dir", "DIR", "Where the database and the files are kept.", default="./onnxfit-data")
]
_URL_HELP = "Its key is read from ONNXFIT_KEY."
Url = Annotated[
    str | None,
    option("--url", "URL", f"The service's address. {_URL_HELP}", default="ONNXFIT_URL, else http://127.0.0.1:8000"),
]
OptionalUrl = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="ONNXFIT_URL",
        help=f"A service to do the work, in place of this machine. {_URL_HELP}",
        show_default=False,
    ),
]

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, a model's folder, or with --url a model's id.")
]
DataArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA...",
        help="A table (CSV, Excel, Parquet, JSON, CoNLL), arrays (.npz), a folder or archive of images or audio, or "
        "with --url an id. Several files are one dataset, with their rows in this order.",
    ),
]
Output = Annotated[str, option("--output", "FILE", "Where to write the model.", "-o")]
SpecFile = Annotated[Path | None, option("--spec", "FILE", "A spec, in JSON or YAML. Options override it.")]
Assignments = Annotated[
    list[str] | None,
    option("--set", "FIELD=VALUE", "Set any field of the spec, as in optimizer.momentum=0.9. May be repeated."),
]
UploadOptions = Annotated[
    list[str] | None,
    option("--upload-option", "NAME=VALUE", "How to read a table, as in sheet=2026 or decimal=comma. May be repeated."),
]
Target = Annotated[
    list[str] | None,
    option("--target", "COLUMN", "The column to predict. May be repeated.", default="target, label, class or y"),
]
Ignore = Annotated[
    list[str] | None, option("--ignore", "COLUMN", "A column to leave out of the inputs. May be repeated.")
]
OrderBy = Annotated[
    list[str] | None,
    option("--order-by", "COLUMN", "Cut a long table into windows, in this column's order. May be repeated."),
]
Series = Annotated[
    list[str] | None, option("--series", "COLUMN", "The column that names each row's series. May be repeated.")
]
Length = Annotated[int | None, option("--length", "N", "The past steps in a window.", default="by the model")]
Horizon = Annotated[int | None, option("--horizon", "N", "The steps to predict.", default="by the model")]
LossKind = Annotated[
    str | None,
    option("--loss", "KIND", "The loss, such as mse, mae or cross_entropy.", default="by the model and the target"),
]
DropMissing = Annotated[bool, typer.Option("--drop-missing", help="Leave out the rows that lack a value.")]
BatchSize = Annotated[
    int | None, option("--batch-size", "N", "Rows in each batch.", default="32, or fewer if the job needs it")
]
Pixels = Annotated[
    str | None,
    option(
        "--pixels",
        "SCALING",
        "How the model takes its pixels: imagenet; a range, such as 0..1, -1..1 or 0..255; or MEAN/STD of pixels from "
        "0 to 255, such as 127/128.",
        default="as the model says",
    ),
]
SampleRate = Annotated[
    int | None,
    option("--sample-rate", "HZ", "The rate of the audio that the model takes.", default="as the model says"),
]
FrameStep = Annotated[
    int | None, option("--frame-step", "N", "Cut each clip into a streaming model's frames, one for each N samples.")
]
FrameLength = Annotated[
    int | None,
    option("--frame-length", "N", "The samples in each of those frames.", default="by the model, or else the step"),
]
State = Annotated[
    list[str] | None,
    option(
        "--state",
        "INPUT=OUTPUT",
        "A streaming model's state, as in h=hn, or none for a model that only has time first. May be repeated.",
        default="by their names",
    ),
]
Tokenizer = Annotated[
    Path | None,
    option(
        "--tokenizer",
        "FILE",
        "The model's tokenizer.json, or a folder with that and its configs, for raw text.",
        default="the one beside the model",
    ),
]
Vocabulary = Annotated[
    Path | None,
    option(
        "--vocabulary",
        "FILE",
        "A recogniser's alphabet: vocab.json, tokens.txt, or a dictionary with a character in each line.",
        default="the one beside the model",
    ),
]
