"""The `onnxfit` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from onnxfit.errors import OnnxfitError

app = typer.Typer(
    help="Send an ONNX model and data, get the same model back, retrained. Settings are ONNXFIT_* variables.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

DataDir = Annotated[
    Path | None, typer.Option(help="Where the database and the files are kept.", show_default="./onnxfit-data")
]


@app.command()
def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.", show_default="8000")] = None,
    data_dir: DataDir = None,
    workers: Annotated[
        int | None, typer.Option(help="Embedded workers; 0 for the API alone.", show_default="1")
    ] = None,
) -> None:
    """Run the API with embedded workers. Migrates the database first."""
    from onnxfit.cli.process import service_process

    options = {"host": host, "port": port, "data_dir": data_dir, "workers": workers}
    with _errors_as_messages(), service_process(with_api=True, **options) as process:
        from onnxfit.cli.server import run_server

        run_server(process)


@app.command()
def worker(
    data_dir: DataDir = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda:N.", show_default="all that are present")] = None,
) -> None:
    """Run one more worker, on the same database and storage as the API."""
    from onnxfit.cli.process import service_process

    with _errors_as_messages(), service_process(with_api=False, data_dir=data_dir, device=device) as process:
        from onnxfit.worker import run_workers

        run_workers(process.store, process.settings, 1, process.stop)


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except OnnxfitError as error:
        typer.echo(f"onnxfit: {error.detail}", err=True)
        raise typer.Exit(1) from None


def main() -> None:
    app()
