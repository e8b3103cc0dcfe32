"""Writing a file so that a crash cannot leave half of it, hashing one, and reading JSON."""

import codecs
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_LINE_BYTES = 256 << 20


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once the block has succeeded."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    """SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and object. Takes CRLF, a byte-order mark and blank lines.

    A line holds at most `MAX_LINE_BYTES`, and nests no deeper than Python's recursion limit.
    """
    with Path(path).open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            with blame_line(path, number):
                record = _parse_line(line)
            if record is not None:
                yield number, record


def read_json(path: Path) -> dict[str, Any]:
    """A file of one object, under the same limits as a line."""
    with path.open("rb") as file:
        try:
            return _parse_line(file.read(MAX_LINE_BYTES + 1)) or {}
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}") from None


def write_json(path: Path, content: Any, **options: Any) -> None:
    with replace_atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=2, **options) + "\n", encoding="utf-8")


@contextmanager
def blame_line(path: str | os.PathLike[str], number: int) -> Iterator[None]:
    """Put the file and line number in front of any `ValueError` from the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}, line {number}: {error}") from None


def _parse_line(line: bytes) -> dict[str, Any] | None:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("the file is UTF-16; save it as UTF-8")
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return None
        record = json.loads(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg}, column {error.colno}); a line must hold one whole object"
        ) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"holds a {type(record).__name__}; each line must hold one JSON object")
    return record
