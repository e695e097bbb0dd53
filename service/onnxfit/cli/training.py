"""`onnxfit train`: turns its options into a spec, which `retraining.py` runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from onnxfit.cli import options
from onnxfit.cli.failures import errors_as_messages
from onnxfit.cli.options import option
from onnxfit.cli.services import service_for
from onnxfit.errors import InvalidInput
from onnxfit.logs import for_a_terminal
from onnxfit.system.imports import lasting_imports

app = typer.Typer()

Patterns = list[str] | None


@app.command()
def train(
    model: options.ModelArgument,
    data: options.DataArgument,
    output: options.Output,
    target: options.Target = None,
    ignore: options.Ignore = None,
    drop_missing: options.DropMissing = False,
    epochs: Annotated[
        int | None, option("--epochs", "N", "Passes over the data.", default="auto, or 10 with a rate")
    ] = None,
    batch_size: options.BatchSize = None,
    learning_rate: Annotated[
        str | None, option("--learning-rate", "RATE", "A number, or auto to choose by trials.", "--lr", default="auto")
    ] = None,
    optimizer: Annotated[
        str | None,
        option("--optimizer", "KIND", "Such as lbfgs, adam, adamw, sgd, rmsprop or adagrad.", default="by the model"),
    ] = None,
    loss: options.LossKind = None,
    only: Annotated[Patterns, option("--train", "PATTERN", "Train only these weights. May be repeated.")] = None,
    freeze: Annotated[Patterns, option("--freeze", "PATTERN", "Leave these weights alone. May be repeated.")] = None,
    new_head: Annotated[bool, typer.Option("--new-head", help="Give the model a last layer for new classes.")] = False,
    lora: Annotated[bool, typer.Option("--lora", help="Train a low-rank update of each linear layer.")] = False,
    validation: Annotated[
        float | None,
        option("--validation", "FRACTION", "The share of rows to hold out.", default="auto, or 0.2 with a rate"),
    ] = None,
    validation_data: Annotated[
        list[str] | None, option("--validation-data", "DATA", "Validate on this instead. May be repeated.")
    ] = None,
    no_validation: Annotated[bool, typer.Option("--no-validation", help="Measure on the training rows.")] = False,
    preserve_data: Annotated[
        list[str] | None, option("--preserve-data", "DATA", "Old rows to replay, against forgetting. May be repeated.")
    ] = None,
    patience: Annotated[
        int | None, option("--patience", "N", "Stop after N epochs without a gain, and keep the best.")
    ] = None,
    require: Annotated[
        list[str] | None,
        option(
            "--require",
            "RULE",
            "Write nothing unless this holds: 'accuracy>=0.9', 'rmse<=2', 'auc+0.01' (a gain), or 'loss' (no worse "
            "than before). May be repeated.",
        ),
    ] = None,
    seed: Annotated[int | None, option("--seed", "N", "The random seed.", default="0")] = None,
    device: Annotated[str | None, option("--device", "DEVICE", "cpu, cuda or cuda:N.", default="a GPU if any")] = None,
    compile: Annotated[
        str | None, option("--compile", "MODE", "Compile the training step: auto, on or off.", default="auto")
    ] = None,
    order_by: options.OrderBy = None,
    series: options.Series = None,
    length: options.Length = None,
    horizon: options.Horizon = None,
    tokenizer: options.Tokenizer = None,
    vocabulary: options.Vocabulary = None,
    pixels: options.Pixels = None,
    sample_rate: options.SampleRate = None,
    frame_step: options.FrameStep = None,
    frame_length: options.FrameLength = None,
    state: options.State = None,
    unroll: Annotated[
        int | None, option("--unroll", "N", "The most steps that gradients flow back through a state.", default="256")
    ] = None,
    upload_option: options.UploadOptions = None,
    spec: options.SpecFile = None,
    assignments: options.Assignments = None,
    plot: Annotated[Path | None, option("--plot", "FILE", "Also write the curves, as SVG.")] = None,
    images: Annotated[
        Path | None, option("--images", "FILE", "Also write held-out images before and after, as PNG.")
    ] = None,
    url: options.OptionalUrl = None,
    name: Annotated[str | None, option("--name", "NAME", "What to call the job on the service.")] = None,
    resume_from: Annotated[str | None, option("--resume-from", "JOB", "A job on the service to resume.")] = None,
    quiet: options.Quiet = False,
    as_json: options.AsJson = False,
) -> None:
    """Retrain a model on data. It needs no server.

    The output has the same graph, with new weights. onnxruntime measures both models on rows that they never saw.

    Exit codes: 1 the job failed, 2 bad input, 3 --require was missed or a worse model would replace a file,
    4 no service, 130 stopped by Ctrl-C.
    """
    with errors_as_messages(as_json), service_for("train", url) as service:
        with lasting_imports():
            from onnxfit.cli import specs
            from onnxfit.cli.inputs import Inputs, data_given, model_given, options_given
            from onnxfit.cli.printing import Printer, print_json
            from onnxfit.cli.retraining import Retraining
            from onnxfit.client.files import named_for, scratch_folder
            from onnxfit.client.specs import checked_spec
            from onnxfit.spec import JobSpec

        if (validation is not None) + (validation_data is not None) + no_validation > 1:
            raise InvalidInput("Give only one of --validation, --validation-data and --no-validation.")
        fields: dict[str, Any] = specs.common_fields(target, ignore, loss, drop_missing, batch_size) | {
            "epochs": epochs,
            "optimizer.kind": optimizer,
            "optimizer.learning_rate": learning_rate,
            "train": only,
            "freeze": freeze,
            "validation.fraction": validation,
            "early_stopping.patience": patience,
            "require": [specs.requirement(rule) for rule in require or ()],
            "seed": seed,
            "device": device,
            "compile": compile,
            "name": name,
            "resume_from": resume_from,
        }
        fields |= specs.window_fields(order_by, series, length, horizon)
        fields |= {"state": specs.state_given(state), "unroll": unroll}
        given = specs.with_pixels(specs.compose(spec, fields, assignments), pixels)
        given = specs.with_audio(given, rate=sample_rate, frame_step=frame_step, frame_length=frame_length)
        if new_head and not given.get("head"):
            given["head"] = {}
        if lora and not given.get("lora"):
            given["lora"] = {}
        specs.hold_rows_out(given, wanted=not no_validation)
        given = checked_spec(JobSpec, given, validates_elsewhere=validation_data is not None)
        if given.get("resume_from") and not url:
            raise InvalidInput("--resume-from needs the --url of the job's service. Here, run the same command again.")
        if url:
            given.setdefault("name", _default_name(model, data))

        with scratch_folder() as scratch:
            inputs = Inputs(
                model_given(model, url, scratch, tokenizer, vocabulary),
                data_given(data, url, scratch),
                None if validation_data is None else data_given(validation_data, url, scratch),
                None if preserve_data is None else data_given(preserve_data, url, scratch),
                options_given(upload_option),
                spec,
            )
            out = Printer(quiet or as_json)
            run = Retraining(inputs, given, named_for(output, zipped=False), plot, images, out, progress=not quiet)
            job = run.run(service)
        if as_json:
            print_json(job.model_dump(mode="json") | {"output": str(run.output)})


def _default_name(model: str, data: list[str]) -> str:
    """Name a job after its files, within the 200 characters that a name may have."""
    name = " on ".join(for_a_terminal(Path(file).stem)[:90] for file in (model, data[0]))
    if len(data) > 1:
        name += f" and {len(data) - 1} more"
    return name
