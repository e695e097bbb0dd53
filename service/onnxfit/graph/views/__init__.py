"""A model as a listing to read, and as a picture."""
