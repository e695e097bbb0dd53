"""What follows from the classes in the training rows: their weights, and those that are absent or forbidden."""
