"""The harness's file of inputs."""

import parity
from tests.helpers.stored_files._common import RAMP, by_name


def harness_inputs(path, write):
    if write:
        parity.save_inputs(path.with_suffix(".npz"), RAMP, {"scale": 2})
    return parity.load_inputs(path.with_suffix(".npz"))


FORMATS = by_name(harness_inputs)
