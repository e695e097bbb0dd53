"""From a module's tensors to those that its file stores. `values` reads them out, and `quantised` encodes levels."""
