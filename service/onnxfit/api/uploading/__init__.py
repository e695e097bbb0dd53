"""Turns uploaded files into stored models and datasets."""
