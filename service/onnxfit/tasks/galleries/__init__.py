"""The tasks that show images with their boxes, masks or labels."""
