"""A dataset that draws from the global random state. It stands alone so that workers can import it."""

import random

import numpy as np


class NoisyExamples:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        image = np.random.rand(2, 2).astype(np.float32)  # noqa: NPY002
        return {
            "image": image,
            "pair": (index, random.random()),
            "name": f"n{index}",
            "odd": index % 2 == 1,
        }
