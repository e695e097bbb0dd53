"""The Python client. Its public names are exported by `onnxfit` itself.

Nothing is imported here, so that `local.py` can start a private service before the rest has loaded.
"""
