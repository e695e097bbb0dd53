"""The HTTP interface. It moves bytes and rows; users' files are only ever opened in child processes.

`app.py` lists the routers. A route's docstring is its description in the OpenAPI schema.
"""

from onnxfit.api.app import create_app

__all__ = ["create_app"]
