"""What training minimises: the model as a torch module, and its losses on a batch."""
