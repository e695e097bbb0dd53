"""What runs in child processes. A task is a module with a `run` function, which the API or a worker starts by name."""
