"""Runs the service in a process: the API's server and the workers. `__main__.py` is the private service."""
