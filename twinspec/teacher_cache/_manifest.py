"""The manifest, which records a cache's teacher and its complete shards."""

import dataclasses
import json
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinspec.files import replace_atomically

FORMAT = "gradtwin teacher cache"
FORMAT_VERSION = 2  # version 1 is the same, without any shard's `scored`
MANIFEST_NAME = "manifest.json"
MAX_MANIFEST_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class TeacherInfo:
    """Describes the teacher whose log-probabilities a cache holds.

    Attributes:
        model: The teacher's name. Resuming a cache under another name raises an error.
        vocab_size: The number of rows in the teacher's output head, which may exceed the size of its
            tokenizer.
        k: The number of slots at each position, from 1 to `vocab_size`.
        temperature: The temperature that the logits were divided by.
        weights: A hash of its weights, or None. Resuming a cache with another raises an error.

    Examples:
        >>> from twinspec.teacher_cache import TeacherInfo
        >>> TeacherInfo(model="gpt2", vocab_size=50257, k=20)
        TeacherInfo(model='gpt2', vocab_size=50257, k=20, temperature=1.0)
    """

    model: str
    vocab_size: int
    k: int
    temperature: float = 1.0
    weights: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        # NumPy scalars are accepted, but JSON cannot write them.
        converters: dict[str, Callable[[Any], Any]] = {
            "model": str,
            "vocab_size": operator.index,
            "k": operator.index,
            "temperature": float,
        }
        for name, convert in converters.items():
            try:
                object.__setattr__(self, name, convert(getattr(self, name)))
            except (TypeError, ValueError) as error:
                raise TypeError(f"{name} is {getattr(self, name)!r}: {error}") from None
        if not 0 < self.vocab_size < 2**31:
            raise ValueError(f"vocab_size is {self.vocab_size}; it must be in [1, 2^31)")
        if not 0 < self.k <= self.vocab_size:
            raise ValueError(f"k is {self.k}; it must be in [1, vocab_size = {self.vocab_size}]")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature is {self.temperature}; it must be finite and above 0")


@dataclass(frozen=True, kw_only=True)
class Shard:
    sequences: int
    positions: int
    size: int
    sha256: str

    def __post_init__(self) -> None:
        if min(map(operator.index, (self.sequences, self.positions, self.size))) < 1:
            raise ValueError("a shard's counts must be above 0")


@dataclass(kw_only=True)
class Manifest:
    teacher: TeacherInfo
    complete: bool
    shards: list[Shard]

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_NAME
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a teacher cache: it has no {MANIFEST_NAME}")
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        try:
            fields = json.loads(path.read_bytes())
            kind, version = fields["format"], fields["format_version"]
            if kind == FORMAT and version in (1, FORMAT_VERSION):
                shards = [Shard(**shard) for shard in fields["shards"]]
                return cls(
                    teacher=TeacherInfo(**fields["teacher"]),
                    complete=fields["complete"],
                    shards=shards,
                )
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"{path} is damaged, or not a teacher cache's manifest ({error!r})"
            ) from None
        raise ValueError(
            f"{path} is a {kind!r} of version {version}; "
            f"this gradtwin reads a {FORMAT!r} of version 1 or {FORMAT_VERSION}"
        )

    def save(self, folder: Path) -> None:
        fields = {"format": FORMAT, "format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        with replace_atomically(folder / MANIFEST_NAME) as partial:
            partial.write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"
