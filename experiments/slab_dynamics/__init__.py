"""Shows the update ratio of each slab and role while a small transformer trains."""
