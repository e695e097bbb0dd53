"""Whole jobs with an empty cache, each timed beside a peer that does the same work in the same run."""
