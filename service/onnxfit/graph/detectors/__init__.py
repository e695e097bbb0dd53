"""A detector's graph: where its layers end, and how its boxes and scores are read for a loss."""
