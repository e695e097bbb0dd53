"""Checks an uploaded model, and brings it into the form that is stored."""
