"""Random draws that depend on `(seed, step, index)` alone."""

from collections.abc import Iterable

from twinspec.balance import HASH_MULTIPLIERS, HASH_OFFSET

_WORD = 0xFFFFFFFF


def random_bits(seed: int, step: int, indices: Iterable[int]) -> list[int]:
    """32 bits for each index."""
    prefix = _mix(_mix(_mix(seed >> 32) ^ (seed & _WORD)) ^ (step & _WORD))
    return [_mix(prefix ^ index) for index in indices]


def bernoulli(seed: int, step: int, probability: float) -> bool:
    """The step's one Bernoulli draw, from index 0."""
    return random_bits(seed, step, [0])[0] >> 1 < round(probability * 2**31)


def random_permutations(seed: int, step: int, count: int) -> list[list[int]]:
    """Draws a permutation of the terms for each term, from the indices 1 to `count**2`."""
    bits = random_bits(seed, step, range(1, count * count + 1))
    rows = (bits[start : start + count] for start in range(0, len(bits), count))
    return [sorted(range(count), key=row.__getitem__) for row in rows]


def _mix(word: int) -> int:
    word = (word + HASH_OFFSET) & _WORD
    word = (word ^ word >> 16) * HASH_MULTIPLIERS[0] & _WORD
    word = (word ^ word >> 13) * HASH_MULTIPLIERS[1] & _WORD
    return word ^ word >> 16
