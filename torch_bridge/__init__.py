"""jaxpack for PyTorch tensors."""
