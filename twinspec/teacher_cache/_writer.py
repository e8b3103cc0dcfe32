"""Writes a teacher cache, so that running the same loop again resumes it."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from twinspec.distill import TeacherTopK
from twinspec.files import checksum, remove_partials, replace_atomically
from twinspec.teacher_cache._manifest import (
    MANIFEST_NAME,
    Manifest,
    Shard,
    TeacherInfo,
    shard_path,
)
from twinspec.teacher_cache._reader import CachedSequence, TeacherCache
from twinspec.teacher_cache._rows import stored_mask, stored_teacher, stored_tokens

SHARD_BYTES = 64 << 20
_RERUN_TOLERANCE = 0.05  # room for a bfloat16 teacher on other hardware
_MAX_TIES = 2  # positions of a short text at which rounding may swap the likeliest tokens


class TeacherCacheWriter:
    """A context manager that stores sequences in order, and marks the cache finished on a clean exit.

    Running the same loop again resumes the cache: sequences that are already stored are compared with
    the new ones and skipped. An exception loses nothing, and a killed process loses at most one shard.

    Args:
        folder: A folder that is missing or empty, or holds an earlier write with the same `info`.
        info: The teacher.
        shard_bytes: The size in bytes after which a new shard is started.

    Raises:
        ValueError: On entry, if the folder holds other files or another teacher, or another writer
            has it open. On exit, if fewer sequences came than are already stored.

    Examples:
        The second pass skips the teacher for all but the first sequence, which it compares.

        >>> from twinspec.distill import TeacherTopK
        >>> from twinspec.teacher_cache import TeacherCacheWriter, TeacherInfo
        >>> info = TeacherInfo(model="tiny", vocab_size=10, k=1)
        >>> teacher = TeacherTopK(ids=[[-1], [2]], logp=[[-0.7]] * 2, tail_mass=[0.5] * 2)
        >>> for attempt in ("first", "second"):
        ...     with TeacherCacheWriter("cache", info) as writer:
        ...         for tokens in ([1, 2], [3, 4]):
        ...             if not writer.skip_stored(tokens):
        ...                 writer.append(tokens, teacher)
        ...                 print(attempt, tokens)
        first [1, 2]
        first [3, 4]
        second [1, 2]
    """

    def __init__(
        self, folder: str | os.PathLike[str], info: TeacherInfo, *, shard_bytes: int = SHARD_BYTES
    ) -> None:
        self.folder = Path(folder)
        self.info = info
        self._shard_bytes = shard_bytes
        self._lock = filelock.FileLock(self.folder / ".lock", blocking=False)
        self._pending: list[dict[str, NDArray[Any]]] = []
        self._pending_bytes = self._seen = 0
        # A stored sequence that `skip_stored` did not skip, so that `append` can compare it.
        self._index_to_compare: int | None = None
        self._has_compared = False

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        is_new = not (self.folder / MANIFEST_NAME).exists()
        if is_new and any(not path.name.startswith(".") for path in self.folder.iterdir()):
            raise ValueError(
                f"{self.folder} holds other files and no {MANIFEST_NAME}; choose an empty folder"
            )
        with ExitStack() as on_failure:
            try:
                on_failure.enter_context(self._lock)
            except filelock.Timeout:
                raise ValueError(f"another writer is at work in {self.folder}") from None
            remove_partials(self.folder)
            if not (self.folder / MANIFEST_NAME).exists():
                Manifest(teacher=self.info, complete=False, shards=[]).save(self.folder)
            self._manifest = Manifest.load(self.folder)
            if self._manifest.teacher != self.info:
                raise ValueError(
                    f"{self.folder} holds {self._manifest.teacher}, not {self.info}; "
                    "choose another folder"
                )
            if len({self._manifest.teacher.weights, self.info.weights} - {None}) > 1:
                raise ValueError(
                    f"{self.folder} holds {self.info.model} with other weights; choose another folder"
                )
            self._stored = TeacherCache(self.folder, allow_partial=True)
            self._seen, self._index_to_compare, self._has_compared = 0, None, False
            on_failure.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._flush()
            if error_type is None:
                if self._seen < len(self._stored):
                    raise ValueError(
                        f"{self.folder} holds {len(self._stored)} sequences, but only {self._seen} "
                        "came; resume from the start of the source, or choose another folder"
                    )
                self._manifest.complete = True
                self._manifest.save(self.folder)
        finally:
            self._lock.release()

    def skip_stored(self, tokens: ArrayLike, scored: ArrayLike | None = None) -> bool:
        """Skips the next sequence if it is already stored, so that the teacher need not run on it.

        The first stored sequence that has a teacher is not skipped, so that `append` can detect a
        teacher with other weights.

        Args:
            tokens: The next sequence's token ids, `[T]`.
            scored: As in `append`.

        Returns:
            True if the sequence was skipped. Otherwise the caller must `append` it.

        Raises:
            ValueError: If the cache holds other tokens for this sequence.
        """
        ids = stored_tokens(tokens, self.info)
        stored = self._next_stored(ids, stored_mask(scored, len(ids)), self._seen)
        if stored is None:
            return False
        self._seen += 1
        if (
            self._has_compared
            or self._index_to_compare is not None
            or (stored.teacher.ids < 0).all()
        ):
            return True
        self._index_to_compare = self._seen - 1
        return False

    def append(
        self, tokens: ArrayLike, teacher: TeacherTopK[Any], scored: ArrayLike | None = None
    ) -> None:
        """Stores one sequence, or compares it with the stored one when resuming.

        If this raises, the call has had no effect and can be repeated.

        Args:
            tokens: The token ids, `[T]`.
            teacher: Row `t` is the distribution of `tokens[t]`, in at most `info.k` slots.
            scored: False at the tokens that no loss should count, `[T]`. Their rows are not stored.
                A teacher that was read from a cache brings its own.

        Raises:
            ValueError: If a shape or an id is invalid, a row's probabilities do not sum to 1, or the
                cache holds other tokens or log-probabilities for this sequence.
        """
        ids = stored_tokens(tokens, self.info)
        mask = stored_mask(getattr(teacher, "scored", None) if scored is None else scored, len(ids))
        rows = {"tokens": ids, "scored": mask} | stored_teacher(teacher, mask, self.info)
        index = self._seen if self._index_to_compare is None else self._index_to_compare
        if stored := self._next_stored(ids, mask, index):
            if not _same_teacher(stored.teacher, rows):
                raise self._mismatch("log-probabilities", index)
            self._has_compared = True
        else:
            if self._pending_bytes >= self._shard_bytes:
                self._flush()
            self._pending.append(rows)
            self._pending_bytes += sum(array.nbytes for array in rows.values())
        self._seen, self._index_to_compare = max(self._seen, index + 1), None

    def _next_stored(
        self, tokens: NDArray[np.int32], scored: NDArray[np.bool_], index: int
    ) -> CachedSequence | None:
        if not self._lock.is_locked:
            raise ValueError("use the writer in a `with` block")
        if index >= len(self._stored):
            return None
        stored = self._stored[index]
        if not np.array_equal(stored.tokens, tokens):
            raise self._mismatch("tokens", index)
        if not np.array_equal(stored_mask(stored.scored, len(tokens)), scored):
            raise self._mismatch("scored tokens", index)
        return stored

    def _mismatch(self, what: str, index: int) -> ValueError:
        return ValueError(
            f"{self.folder} holds other {what} for sequence {index}; resume with the same "
            "teacher and source in the same order, or choose another folder"
        )

    def _flush(self) -> None:
        if not self._pending:
            return
        # safetensors writes an array's raw memory, ignoring its strides.
        arrays = {
            name: np.ascontiguousarray(np.concatenate([rows[name] for rows in self._pending]))
            for name in self._pending[0]
        }
        if arrays["scored"].all():
            del arrays["scored"]
        lengths = [len(rows["tokens"]) for rows in self._pending]
        arrays["offsets"] = np.cumsum([0, *lengths], dtype=np.int64)
        path = shard_path(self.folder, len(self._manifest.shards))
        with replace_atomically(path) as partial:
            partial.write_bytes(safetensors.numpy.save(arrays))
        size, sha256 = path.stat().st_size, checksum(path)
        shard = Shard(sequences=len(lengths), positions=sum(lengths), size=size, sha256=sha256)
        # A shard counts only once the manifest lists it; an unlisted one is overwritten.
        manifest = replace(self._manifest, complete=False, shards=[*self._manifest.shards, shard])
        manifest.save(self.folder)
        self._manifest, self._pending, self._pending_bytes = manifest, [], 0


def rewind_to_damage(folder: str | os.PathLike[str]) -> int:
    """Drops the first damaged or missing shard, and all after it, from a cache's manifest.

    The cache is then unfinished, and writing it again repairs it. An intact cache is left as it is.

    Args:
        folder: The cache's folder.

    Returns:
        The number of sequences that are kept.

    Examples:
        Each sequence gets a shard of its own here, and the second shard is lost.

        >>> from pathlib import Path
        >>> from twinspec.distill import TeacherTopK
        >>> from twinspec.teacher_cache import TeacherCacheWriter, TeacherInfo, rewind_to_damage
        >>> info = TeacherInfo(model="tiny", vocab_size=10, k=1)
        >>> with TeacherCacheWriter("cache", info, shard_bytes=1) as writer:
        ...     writer.append([1, 2, 3], TeacherTopK([[-1], [2], [4]], [[-0.7]] * 3, [0.5] * 3))
        ...     writer.append([5, 6], TeacherTopK([[-1], [7]], [[-0.7]] * 2, [0.5] * 2))
        >>> Path("cache/shard-00001.safetensors").unlink()
        >>> rewind_to_damage("cache")
        1
    """
    folder = Path(folder)
    manifest = Manifest.load(folder)
    for index, shard in enumerate(manifest.shards):
        path = shard_path(folder, index)
        if not path.is_file() or checksum(path) != shard.sha256:
            manifest = replace(manifest, complete=False, shards=manifest.shards[:index])
            manifest.save(folder)
            break
    return sum(shard.sequences for shard in manifest.shards)


def _same_teacher(stored: TeacherTopK[NDArray[Any]], rows: dict[str, NDArray[Any]]) -> bool:
    """Returns whether each position's likeliest stored token keeps about its probability in `rows`."""
    slot = stored.logp.argmax(-1, keepdims=True)
    token, logp = (np.take_along_axis(array, slot, -1) for array in (stored.ids, stored.logp))
    found = rows["ids"] == token
    probability = np.exp(rows["logp"]).sum(-1, keepdims=True, where=found)
    # Two flat teachers differ little in any probability, but have few ids in common.
    mostly_absent = (~found.any(-1)).sum() > max(_MAX_TIES, len(found) / 2)
    return not mostly_absent and np.allclose(
        probability, np.exp(logp), rtol=0, atol=_RERUN_TOLERANCE
    )
