"""A physics-informed network whose residual loss dominates its boundary loss unless they are balanced."""
