"""The JAX side of each component. Import from the subpackages."""
