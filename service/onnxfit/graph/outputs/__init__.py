"""What a model's outputs mean: their activation, their classes, and the scores behind a label."""
