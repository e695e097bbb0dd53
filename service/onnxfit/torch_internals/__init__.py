"""Every use of a private name of torch, so that an upgrade of torch has one folder to check.

Each function or alias says why no public call serves. Nothing here imports the rest of onnxfit. `inductor` takes
seconds to import, so only the compiler's process imports it.
"""
