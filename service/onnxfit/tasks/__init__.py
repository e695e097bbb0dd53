"""What runs in child processes. `schemas/tasks.py` declares each task, and says which module here implements it."""
