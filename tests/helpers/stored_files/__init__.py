"""One small file of every format, as a release stores it.

A format is a function of `(path, write)`. It writes the file if asked to, and returns what using the
file gives. A folder under `tests/stored` is never rewritten: a new format, or a new version or field
of one, gets a new folder.
"""

import jax
import numpy as np

from tests.helpers.stored_files import balancers, distillation, harness, memories, runs

FORMATS = balancers.FORMATS | distillation.FORMATS | harness.FORMATS
FORMATS |= memories.FORMATS | runs.FORMATS


def numbers(result):
    return [float(x) for leaf in jax.tree.leaves(result) for x in np.asarray(leaf).flat]
