"""What runs in child processes. Each module has a `run` function, which the API or the worker starts by name."""
