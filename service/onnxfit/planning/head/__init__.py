"""Gives a model a new head, for other classes or another task."""
