"""Normalisation layers, with and without running statistics."""
