"""Scores a model, compares two, and checks a result before it is returned."""
