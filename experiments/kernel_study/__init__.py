"""Real kernels with planted faults, and torch's own operators, under each checker."""
