"""What the formats share."""

import numpy as np

RAMP = np.linspace(-1, 1, 12, dtype=np.float32).reshape(1, 3, 4)


def wave(*shape):
    """Varied inputs that depend on no library's random numbers."""
    return np.sin(np.arange(np.prod(shape)) ** 2).astype(np.float32).reshape(shape)


def by_name(*formats):
    return {use.__name__: use for use in formats}
