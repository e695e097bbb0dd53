"""Turns a dataset's columns into what a model's inputs take."""
