"""The PyTorch side of each component. Import from the subpackages."""
