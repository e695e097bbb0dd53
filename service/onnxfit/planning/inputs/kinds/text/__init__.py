"""The kinds of column that become a model's tokens. A job has one of them, and `tokenising.py` has what they share."""
