"""What training adds for a quantised model: `ranges` that follow the activations, and `encoding` for its file."""
