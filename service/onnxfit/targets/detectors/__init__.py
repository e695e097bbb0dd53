"""Finds a detector's boxes and scores, and what they mean. `detector.py` has the result, and the steps to it."""
