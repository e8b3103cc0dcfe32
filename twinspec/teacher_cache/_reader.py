"""Reads a teacher cache through memory maps."""

import bisect
import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from twinspec.distill import EMPTY_SLOT, NO_LABEL, TeacherTopK, at_temperature
from twinspec.files import checksum
from twinspec.teacher_cache._manifest import Manifest, shard_path

_MAX_OPEN_SHARDS = 256
_REMEDY = "copy it again, or call rewind_to_damage(folder) and write the cache again"


class CachedSequence(NamedTuple):
    """One sequence of a `TeacherCache`, as NumPy arrays.

    Attributes:
        tokens: The token ids, `[T]`.
        teacher: Row `t` is the distribution of `tokens[t]`, given the tokens before it. Its `ids` and
            `logp` have shape `[T, K]`.

    Examples:
        The first token has nothing before it, so it has no teacher.

        >>> from twinspec.distill import TeacherTopK
        >>> from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter, TeacherInfo
        >>> info = TeacherInfo(model="tiny", vocab_size=10, k=1)
        >>> with TeacherCacheWriter("cache", info) as writer:
        ...     writer.append([1, 2, 3], TeacherTopK([[-1], [2], [4]], [[-0.7]] * 3, [0.5] * 3))
        >>> tokens, teacher = TeacherCache("cache")[0]
        >>> tokens.tolist(), teacher.present.tolist()
        ([1, 2, 3], [False, True, True])
    """

    tokens: Int[np.ndarray, "T"]
    teacher: TeacherTopK[NDArray[Any]]

    @property
    def scored(self) -> Bool[np.ndarray, "T"] | None:
        """False at the tokens that no loss counts, such as a user's turns, or None if all count."""
        return getattr(self.teacher, "scored", None)


class CachedBatch(NamedTuple):
    """Sequences that are shifted for a causal student and padded on the right, as NumPy arrays.

    The student's hidden state at `inputs[b, t]` is scored against the other fields at `[b, t]`.

    Attributes:
        inputs: Each sequence without its last token, `[B, T]`.
        teacher: The distribution of the token that follows each input, with `ids` of shape `[B, T, K]`.
        labels: The token that follows each input, `[B, T]`, and -100 where `mask` is False.
        mask: False in the padding and where that token is not scored, `[B, T]`. It is no attention mask.

    Examples:
        >>> from twinspec.distill import TeacherTopK
        >>> from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter, TeacherInfo
        >>> info = TeacherInfo(model="tiny", vocab_size=10, k=1)
        >>> with TeacherCacheWriter("cache", info) as writer:
        ...     writer.append([1, 2, 3], TeacherTopK([[-1], [2], [4]], [[-0.7]] * 3, [0.5] * 3))
        ...     writer.append([5, 6], TeacherTopK([[-1], [7]], [[-0.7]] * 2, [0.5] * 2))
        >>> batch = TeacherCache("cache").batch([0, 1])
        >>> batch.inputs.tolist(), batch.labels.tolist()
        ([[1, 2], [5, 0]], [[2, 3], [6, -100]])
        >>> batch.teacher.ids[..., 0].tolist()
        [[2, 4], [7, -1]]
    """

    inputs: Int[np.ndarray, "B T"]
    teacher: TeacherTopK[NDArray[Any]]
    labels: Int[np.ndarray, "B T"]
    mask: Bool[np.ndarray, "B T"]


class TeacherCache:
    """Reads a cache folder as a sequence of `CachedSequence`, through memory maps.

    It supports `len`, indexing and iteration, and can be pickled for data-loader workers. Opening it
    checks each shard's size. A shard's checksum is verified when it is first read.

    Args:
        folder: A folder written by `TeacherCacheWriter`, `cache_jsonl` or `cache_teacher`.
        vocab_size: The student's vocabulary size. If given, the cache's must equal it.
        allow_partial: Whether to read what an interrupted write has stored so far.

    Attributes:
        folder: The folder, as a `Path`.
        info: The cache's `TeacherInfo`.

    Raises:
        FileNotFoundError: If the manifest or a shard is missing.
        ValueError: If the cache is damaged or unfinished, or has another vocabulary size.

    Examples:
        >>> from twinspec.distill import TeacherTopK
        >>> from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter, TeacherInfo
        >>> info = TeacherInfo(model="tiny", vocab_size=10, k=1)
        >>> with TeacherCacheWriter("cache", info) as writer:
        ...     writer.append([1, 2, 3], TeacherTopK([[-1], [2], [4]], [[-0.7]] * 3, [0.5] * 3))
        ...     writer.append([5, 6], TeacherTopK([[-1], [7]], [[-0.7]] * 2, [0.5] * 2))
        >>> cache = TeacherCache("cache", vocab_size=10)
        >>> cache.verify()
        >>> len(cache), cache.positions, cache.highest_id()
        (2, 5, 7)
        >>> cache.batch([0, 1], length=3).mask.tolist()
        [[True, True, False], [True, False, False]]
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        vocab_size: int | None = None,
        allow_partial: bool = False,
    ) -> None:
        self.folder = Path(folder)
        manifest = Manifest.load(self.folder)
        self.info, self._shards = manifest.teacher, manifest.shards
        self._starts = list(itertools.accumulate((s.sequences for s in self._shards), initial=0))
        self._open: dict[int, Any] = {}
        self._verified: set[int] = set()
        if vocab_size not in (None, self.info.vocab_size):
            raise ValueError(
                f"{folder} holds {self.info.model} with a vocabulary of {self.info.vocab_size}, "
                f"not {vocab_size}; the student must share the teacher's vocabulary"
            )
        if not (manifest.complete or allow_partial):
            raise ValueError(
                f"{folder} is unfinished, at {len(self)} sequences; write it again to resume, "
                "or pass allow_partial=True"
            )
        for index, shard in enumerate(self._shards):
            path = shard_path(self.folder, index)
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing; {_REMEDY}")
            if (size := path.stat().st_size) != shard.size:
                problem = "truncated" if size < shard.size else "too long"
                raise ValueError(f"{path} is {problem}: {size} bytes of {shard.size}; {_REMEDY}")

    @property
    def positions(self) -> int:
        """The number of tokens in all sequences together."""
        return sum(shard.positions for shard in self._shards)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[CachedSequence]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> CachedSequence:
        if isinstance(index, slice):
            raise TypeError("a cache takes no slice; use torch's Subset(cache, range(start, stop))")
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"sequence {index} is not in a cache of {len(self)}")
        index = operator.index(index) % len(self)
        number = bisect.bisect_right(self._starts, index) - 1
        local = index - self._starts[number]
        try:
            shard = self._shard(number)
            start, stop = shard.get_slice("offsets")[local : local + 2].tolist()
            names = ("tokens", "ids", "logp", "tail_mass")
            tokens, ids, logp, tail_mass = (shard.get_slice(name)[start:stop] for name in names)
            has_mask = "scored" in shard.keys()  # noqa: SIM118 (it is no dictionary)
            scored = shard.get_slice("scored")[start:stop] if has_mask else None
        except (SafetensorError, OverflowError) as error:
            raise ValueError(f"{shard_path(self.folder, number)} is damaged: {error}") from None
        teacher = TeacherTopK(ids, logp, tail_mass, (ids >= 0).any(-1))
        teacher = at_temperature(teacher, self.info.temperature)
        if scored is not None and not scored.all():
            vars(teacher)["scored"] = scored  # so that it goes along into another cache
        return CachedSequence(tokens, teacher)

    def batch(
        self, indices: Iterable[int], *, length: int | None = None, pad_id: int = 0
    ) -> CachedBatch:
        """Shifts and pads sequences into a batch for a causal student.

        Args:
            indices: The sequences to read, in the order of the batch's rows.
            length: The number of positions to truncate or pad to. The default fits the longest
                sequence, which has one position fewer than it has tokens.
            pad_id: The token that pads `inputs`.

        Returns:
            A `CachedBatch` with `inputs` of shape `[len(indices), length]`.
        """
        sequences = [self[index] for index in indices]
        if length is None:
            length = max((len(sequence.tokens) - 1 for sequence in sequences), default=0)
        if length < 0:
            raise ValueError(f"length is {length}; it must be 0 or more")
        shape = (len(sequences), length)
        inputs = np.full(shape, pad_id, np.int32)
        labels = np.full(shape, NO_LABEL, np.int32)
        padded = TeacherTopK(
            ids=np.full((*shape, self.info.k), EMPTY_SLOT, np.int32),
            logp=np.full((*shape, self.info.k), -np.inf, np.float32),
            tail_mass=np.ones(shape, np.float32),
            present=np.zeros(shape, bool),
        )
        for row, sequence in enumerate(sequences):
            tokens, teacher = sequence
            count = min(len(tokens) - 1, length)
            inputs[row, :count] = tokens[:count]
            if sequence.scored is not None:
                tokens = np.where(sequence.scored, tokens, NO_LABEL)
            targets: Iterable[Any] = zip((labels, *padded), (tokens, *teacher), strict=True)
            for target, source in targets:
                target[row, :count] = source[1 : count + 1]
        return CachedBatch(
            inputs, at_temperature(padded, self.info.temperature), labels, labels != NO_LABEL
        )

    def highest_id(self) -> int:
        """Finds the highest id among all tokens and all of the teacher's ids, by reading every shard.

        Returns:
            That id, or -1 if the cache is empty. A student's vocabulary must be larger than it.
        """
        shards = map(self._shard, range(len(self._shards)))
        maxima = (
            int(shard.get_tensor(name).max()) for shard in shards for name in ("tokens", "ids")
        )
        return max(maxima, default=-1)

    def verify(self) -> None:
        """Reads every shard and compares its SHA-256 with the manifest's.

        Raises:
            ValueError: If a shard has changed. The message names the first such file.
        """
        for number in range(len(self._shards)):
            self._verify(number)

    def _verify(self, number: int) -> None:
        if checksum(path := shard_path(self.folder, number)) != self._shards[number].sha256:
            raise ValueError(f"{path} is damaged: its checksum has changed; {_REMEDY}")
        self._verified.add(number)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}  # a worker process opens its own memory maps

    def _shard(self, number: int) -> Any:
        shard = self._open.get(number)
        if shard is None:
            if number not in self._verified:
                self._verify(number)
            if len(self._open) >= _MAX_OPEN_SHARDS:
                self._open.clear()
            shard = self._open[number] = safe_open(shard_path(self.folder, number), "numpy")
        return shard
