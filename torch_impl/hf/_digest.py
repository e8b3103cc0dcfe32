"""Hashes all of a model's weights, so that what one model computed is not taken for another's."""

import hashlib
from collections.abc import Iterable, Iterator

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

_BLOCK = 1 << 24  # elements that are copied to the host at a time


def tensor_digest(tensor: Tensor) -> bytes:
    """Floats are rounded first, so that loading a model in bfloat16 gives the same hash."""
    digest = hashlib.sha256()
    for block in tensor.detach().flatten().split(_BLOCK):
        rounded = block.to(torch.bfloat16) if block.is_floating_point() else block
        digest.update(rounded.cpu().view(torch.uint8).numpy().data)
    return digest.digest()


def combined(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def model_digest(model: nn.Module) -> str:
    """It fetches offloaded weights, and counts a tied one wherever it is used."""

    def digests() -> Iterator[bytes]:
        for module in model.modules():
            with align_module_device(module):
                yield from map(tensor_digest, module.parameters(recurse=False))

    return combined(digests())
