"""The `onnxfit` command. `commands.py` lists its subcommands."""

import sys

from onnxfit.cli.services import head_start
from onnxfit.cli.streams import prepare_streams


def main() -> None:
    prepare_streams()
    with head_start(sys.argv[1:]):
        from onnxfit.cli.commands import app
        from onnxfit.cli.failures import misuse_as_json

        with misuse_as_json():
            app(prog_name="onnxfit")
