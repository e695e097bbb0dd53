"""The commands that look at a model or at data, and change nothing."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from onnxfit.cli import options
from onnxfit.cli.failures import errors_as_messages
from onnxfit.cli.options import option
from onnxfit.cli.services import client_of, service_for
from onnxfit.errors import InvalidInput
from onnxfit.system.imports import lasting_imports

app = typer.Typer()

_ONLY_IF_STORED = {"id", "created_at"}  # left out for a file, whose upload is deleted again
Everything = Annotated[bool, typer.Option("--all", help="Do not cut a long list short.")]


@app.command()
def evaluate(
    model: options.ModelArgument,
    data: options.DataArgument,
    part: Annotated[
        list[str] | None,
        options.option(
            "--part", "NAME", "The dataset's part to measure. May be repeated.", default="test, else validation"
        ),
    ] = None,
    target: options.Target = None,
    ignore: options.Ignore = None,
    drop_missing: options.DropMissing = False,
    loss: options.LossKind = None,
    batch_size: options.BatchSize = None,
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
    upload_option: options.UploadOptions = None,
    spec: options.SpecFile = None,
    assignments: options.Assignments = None,
    url: options.OptionalUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a model on data, with no training.

    onnxruntime measures all rows, or the test part of a dataset that has one. The spec may be a job's, whose training
    fields are then ignored.
    """
    with errors_as_messages(as_json), service_for("evaluate", url) as service:
        with lasting_imports():
            from onnxfit.cli import specs
            from onnxfit.cli.inputs import data_given, model_given, options_given
            from onnxfit.cli.printing import Printer, print_json
            from onnxfit.cli.reports import report_evaluation
            from onnxfit.client.files import scratch_folder

        fields = specs.common_fields(target, ignore, loss, drop_missing, batch_size)
        fields |= specs.window_fields(order_by, series, length, horizon)
        fields["state"] = specs.state_given(state)
        given = specs.with_pixels(specs.compose(spec, fields, assignments), pixels)
        given = specs.without_training(
            specs.with_audio(given, rate=sample_rate, frame_step=frame_step, frame_length=frame_length)
        )
        if part:
            given["part"] = part[0] if len(part) == 1 else part
        upload_options = options_given(upload_option)
        with scratch_folder() as scratch:
            files = model_given(model, url, scratch, tokenizer, vocabulary), data_given(data, url, scratch)
            with client_of(service) as client:
                evaluation = client.evaluate(*files, upload_options=upload_options, **given)
        if as_json:
            print_json(evaluation)
        else:
            report_evaluation(Printer(), evaluation)


@app.command()
def inspect(
    model: options.ModelArgument,
    everything: Everything = False,
    url: options.OptionalUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a model's inputs, outputs, weights and problems."""
    with errors_as_messages(as_json), service_for("inspect", url) as service, ExitStack() as stack:
        with lasting_imports():
            from onnxfit.cli.descriptions import describe_model
            from onnxfit.cli.inputs import model_given
            from onnxfit.cli.printing import Printer, print_json
            from onnxfit.client.files import scratch_folder

        given = model_given(model, url, stack.enter_context(scratch_folder()))
        client = stack.enter_context(client_of(service))
        if isinstance(given, str):
            inspected = client.model(given)
        else:
            inspected = client.upload_model(given)
            client.delete(inspected)
        if as_json:
            print_json(inspected.model_dump(exclude=None if isinstance(given, str) else _ONLY_IF_STORED))
        else:
            describe_model(Printer(), inspected, everything)


@app.command()
def preview(
    data: options.DataArgument,
    everything: Everything = False,
    upload_option: options.UploadOptions = None,
    url: options.OptionalUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """Show how data is read: its columns, types and missing values."""
    with errors_as_messages(as_json), service_for("preview", url) as service, ExitStack() as stack:
        with lasting_imports():
            from onnxfit.cli.descriptions import describe_dataset
            from onnxfit.cli.inputs import data_given, options_given
            from onnxfit.cli.printing import Printer, print_json
            from onnxfit.client.files import scratch_folder

        given = data_given(data, url, stack.enter_context(scratch_folder()))
        upload_options = options_given(upload_option)
        client = stack.enter_context(client_of(service))
        if isinstance(given, str):
            dataset = client.dataset(given)
        else:
            dataset = client.upload_dataset(given, upload_options=upload_options)
            stack.callback(client.delete, dataset)
        first_rows = client.preview(dataset)
        if as_json:
            left_out = None if isinstance(given, str) else _ONLY_IF_STORED
            print_json(dataset.model_dump(exclude=left_out) | {"preview": first_rows})
        else:
            describe_dataset(Printer(), dataset, first_rows, everything)


@app.command()
def images(
    source: Annotated[
        list[str],
        typer.Argument(metavar="DATA...", help="A folder or archive of images, or with --url a dataset's or job's id."),
    ],
    output: Annotated[Path, option("--output", "FILE", "Where to write the picture, as PNG.", "-o")],
    model: Annotated[str | None, option("--model", "MODEL", "Draw the images as this model gets them.")] = None,
    augmented: Annotated[bool, typer.Option("--augmented", help="Apply the spec's augmentation too.")] = False,
    part: Annotated[str | None, option("--part", "PART", "Only this part of the dataset, such as test.")] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="For a job, the lowest score of a box.")] = 0.3,
    start: Annotated[int, typer.Option(min=0, metavar="N", help="How many images to skip.")] = 0,
    limit: Annotated[int, typer.Option(min=1, max=48, metavar="N", help="How many images to draw.")] = 12,
    upload_option: options.UploadOptions = None,
    spec: options.SpecFile = None,
    assignments: options.Assignments = None,
    url: options.OptionalUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """Draw images with their boxes, masks or labels.

    For a job, draw its held-out images with the truth, and with what the model finds before and after.
    """
    with errors_as_messages(as_json), service_for("images", url) as service:
        with lasting_imports():
            from onnxfit.cli import specs
            from onnxfit.cli.inputs import check_sheet_path, data_given, id_on_service, model_given, options_given
            from onnxfit.cli.printing import Printer, print_json
            from onnxfit.client.files import scratch_folder
            from onnxfit.client.ids import is_id

        check_sheet_path(output)
        given = specs.compose(spec, {}, assignments)
        if len(source) == 1 and is_id(source[0], "job"):
            job = id_on_service(url, source[0])
            if model or augmented or part or upload_option or given:
                raise InvalidInput("A job's images follow its own spec. They take --min-score, --start and --limit.")
            with client_of(service) as client:
                sheet = client.job_images(job, min_score=min_score, start=start, limit=limit)
        else:
            with scratch_folder() as scratch, client_of(service) as client:
                sheet = client.images(
                    data_given(source, url, scratch),
                    model=model and model_given(model, url, scratch),
                    augmented=augmented,
                    part=part,
                    start=start,
                    limit=limit,
                    upload_options=options_given(upload_option),
                    **given,
                )
        sheet.save(output)
        if as_json:
            print_json({"output": str(output)})
        else:
            Printer().line(f"Wrote {output}")
