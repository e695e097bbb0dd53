"""The commands for the jobs, models and datasets on a service."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Annotated, cast

import typer

from onnxfit.cli import options
from onnxfit.cli.failures import Interrupted, errors_as_messages
from onnxfit.errors import InvalidInput

if TYPE_CHECKING:
    from onnxfit.client.client import Client
    from onnxfit.schemas.resources import Dataset, Job, Model, Status

app = typer.Typer()

JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id.")]
AnyId = Annotated[str, typer.Argument(metavar="ID", help="The id of a job, a model or a dataset.")]
_CANCEL_SECONDS = 30


class ResourceKind(StrEnum):
    JOBS = "jobs"
    MODELS = "models"
    DATASETS = "datasets"


@app.command("list")
def list_items(
    kind: Annotated[ResourceKind, typer.Argument(help="What to list.")] = ResourceKind.JOBS,
    status: Annotated[
        str | None, options.option("--status", "STATE", "Only jobs that are running, failed, and so on.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The most to list.")] = 50,
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """List a service's jobs, models or datasets, newest first."""
    with _connected(url, as_json) as client:
        from onnxfit.cli.descriptions import list_any
        from onnxfit.cli.printing import Printer, print_json

        if status and kind != ResourceKind.JOBS:
            raise InvalidInput(f"--status is for jobs, not for {kind}.")
        items: Iterator[Job | Model | Dataset]
        if kind == ResourceKind.JOBS:
            items = client.jobs(status=cast("Status | None", status))
        elif kind == ResourceKind.MODELS:
            items = client.models()
        else:
            items = client.datasets()
        newest: list[Job | Model | Dataset] = list(islice(items, limit))
        has_more = next(items, None) is not None
        if as_json:
            print_json({"items": newest, "has_more": has_more})
        elif newest:
            list_any(Printer(), newest)
        else:
            wanted = f"{status} {kind}" if status else kind
            typer.echo(f"{client.url} has no {wanted}.", err=True)
        if has_more and not as_json:
            typer.echo(f"These are the newest {limit}. --limit lists more.", err=True)


@app.command()
def show(
    id: AnyId,
    log: Annotated[bool, typer.Option("--log", help="Print the job's log.")] = False,
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a job, a model or a dataset on a service."""
    with _connected(url, as_json) as client:
        from onnxfit.cli.descriptions import describe_dataset, describe_model
        from onnxfit.cli.printing import Printer, print_json
        from onnxfit.cli.reports import describe_job
        from onnxfit.client.ids import kind_of

        kind = kind_of(id)
        out = Printer()
        if log and as_json:
            print_json({"log": client.log(id)})
        elif log:
            for line in client.log(id).splitlines():
                out.line(line)
        elif as_json:
            getters: dict[str, Callable[[str], object]] = {
                "job": client.job,
                "model": client.model,
                "data": client.dataset,
            }
            print_json(getters[kind](id))
        elif kind == "job":
            describe_job(out, client, client.job(id))
        elif kind == "model":
            describe_model(out, client.model(id), every_weight=True)
        else:
            describe_dataset(out, client.dataset(id), client.preview(id), every_column=True)


@app.command()
def watch(job: JobId, url: options.Url = None, as_json: options.AsJson = False) -> None:
    """Follow a job on a service until it ends.

    The exit code is as for `train`. Ctrl-C leaves the job running.
    """
    with _connected(url, as_json) as client, _advising_on_interrupt(job):
        from onnxfit.cli.printing import Printer, print_json
        from onnxfit.cli.reports import follow_job, report_result

        out = Printer(quiet=as_json)
        ended = follow_job(out, client, client.job(job), progress=True)
        report_result(out, ended)
        if as_json:
            print_json(ended)


@app.command()
def cancel(job: JobId, url: options.Url = None, as_json: options.AsJson = False) -> None:
    """Stop a job on a service. It keeps a checkpoint."""
    with _connected(url, as_json) as client:
        from onnxfit.cli.printing import print_json
        from onnxfit.cli.reports import after_cancel

        stopped = client.job(client.cancel(job), wait=_CANCEL_SECONDS)
        if as_json:
            print_json(stopped)
        else:
            typer.echo(after_cancel(stopped))


@app.command()
def download(
    id: Annotated[str, typer.Argument(metavar="ID", help="The id of a job or a model.")],
    output: options.Output,
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """Save a model from a service.

    For a job, that is its retrained model, and this waits until there is one.
    """
    with _connected(url, as_json) as client:
        from onnxfit.cli.printing import Printer, print_json
        from onnxfit.client.files import check_writable, named_for
        from onnxfit.client.ids import kind_of

        check_writable(named_for(output, zipped=False))
        if kind_of(id) == "job":
            with _advising_on_interrupt(id):
                client.wait(id)
        written = client.download(id, output)
        if as_json:
            print_json({"output": str(written)})
        else:
            Printer().line(f"Wrote {written}")


@app.command()
def delete(id: AnyId, url: options.Url = None, as_json: options.AsJson = False) -> None:
    """Delete an ended job, a model or a dataset from a service."""
    with _connected(url, as_json) as client:
        from onnxfit.cli.printing import print_json

        client.delete(id)
        if as_json:
            print_json({"deleted": id})
        else:
            typer.echo(f"Deleted {id}.")


@contextmanager
def _connected(url: str | None, as_json: bool) -> Iterator["Client"]:
    with errors_as_messages(as_json):
        from onnxfit.client.client import Client

        with Client(url) as client:
            yield client


@contextmanager
def _advising_on_interrupt(job: str) -> Iterator[None]:
    """If the block is interrupted, tell the user that the job is still running."""
    try:
        yield
    except Interrupted as stop:
        stop.advice = f"The job goes on. `onnxfit watch {job}` follows it, and `onnxfit cancel {job}` stops it."
        raise
