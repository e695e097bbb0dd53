"""Puts the subcommands together. Each imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from onnxfit import __version__
from onnxfit.cli import examining, hosting, keys, remote, training

app = typer.Typer(
    help="Retrain an ONNX model on new data, and get the same model back with new weights.\n\n"
    "Start with: onnxfit train model.onnx data.csv -o better.onnx",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich alone would take half of the time of `--help`
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for module in (training, examining, remote, hosting):
    app.add_typer(module.app)
app.add_typer(keys.app, name="keys")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"onnxfit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass
