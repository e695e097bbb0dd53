"""One attempt at a job. `attempt.py` has its steps from top to bottom."""
