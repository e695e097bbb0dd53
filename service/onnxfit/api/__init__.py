"""The HTTP interface. It moves bytes and rows; users' files are only ever opened in child processes."""

from onnxfit.api.app import create_app

__all__ = ["create_app"]
