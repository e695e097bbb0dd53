"""The training step and the loop around it. No SQL, no HTTP."""
