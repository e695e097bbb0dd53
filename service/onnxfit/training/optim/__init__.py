"""From gradients to new weights: the optimizers, their groups of weights and their schedules."""
