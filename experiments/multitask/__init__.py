"""Three tasks on one trunk: naming two overlaid digits, and drawing them again."""
