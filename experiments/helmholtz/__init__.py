"""A physics-informed network whose boundary loss drowns unless it is balanced."""
