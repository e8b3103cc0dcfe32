"""Three tasks on one trunk: classifying two overlaid digits, and reconstructing the image."""
