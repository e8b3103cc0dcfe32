"""Atomic writes, checksums, and JSON readers with size limits."""

import codecs
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from twinspec.checks import check_format

MAX_LINE_BYTES = 256 << 20
PARTIAL = ".partial"  # the prefix of every temporary name
_RANDOM_CHARACTERS = 8  # which `tempfile` adds; a checkpoint's temporary name is longer
_BLANK_CHECKSUM = 64 * "0"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` once the block has succeeded.

    A symbolic link is followed, and a pipe or a device is written to.
    """
    is_stream = path.exists() and not path.is_file()
    target = path if is_stream else path.resolve()
    # A folder, since the file that `mkstemp` makes could be read by its owner alone.
    with (
        nullcontext() if is_stream else _writing_in(target.parent),
        tempfile.TemporaryDirectory(
            prefix=PARTIAL, dir=None if is_stream else target.parent
        ) as folder,
    ):
        partial = Path(folder) / target.name
        yield partial
        with partial.open("r+b") as file:
            if is_stream:
                with target.open("wb") as stream:
                    shutil.copyfileobj(file, stream)
                return
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        partial.replace(target)


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Writers share a lock on the folder. One that is alone there deletes what killed ones have left."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # Windows and some network disks have no such lock
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for partial in folder.glob(PARTIAL + "?" * _RANDOM_CHARACTERS):
                    shutil.rmtree(partial, ignore_errors=True)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


def remove_partials(folder: Path) -> None:
    """Deletes the temporary files of killed writers. The caller must hold the folder's lock."""
    for partial in folder.glob(f"{PARTIAL}*"):
        shutil.rmtree(partial, ignore_errors=True)


def write_sealed(
    path: Path, serialise: Callable[[dict[str, str]], bytes], metadata: dict[str, str]
) -> None:
    """Writes the safetensors file `serialise(metadata)`, with its own checksum added to the metadata."""
    data = serialise(metadata | {"sha256": _BLANK_CHECKSUM})
    offset = data.index(_checksum_entry(_BLANK_CHECKSUM))
    with replace_atomically(path) as partial, partial.open("wb") as file:
        file.write(data)
        file.seek(offset)
        file.write(_checksum_entry(hashlib.sha256(data).hexdigest()))


@contextmanager
def read_sealed(
    path: Path, framework: str, format_name: str, version: int
) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """Yields a safetensors file's arrays and metadata. An error in the block names the file."""
    try:
        with safe_open(path, framework) as file:
            check_format(metadata := file.metadata(), format_name, version)
            _verify_checksum(path, metadata)
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
        yield arrays, metadata
    except KeyError as error:
        raise ValueError(f"{path} cannot be read: it lacks {error}") from None
    except (SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _verify_checksum(path: Path, metadata: Mapping[str, str]) -> None:
    """Accepts a file without one, as earlier releases wrote them."""
    if (digest := metadata.get("sha256")) is None:
        return
    with path.open("rb") as file:
        length = file.read(8)
        header = file.read(int.from_bytes(length, "little"))
        blank = length + header.replace(
            _checksum_entry(digest), _checksum_entry(_BLANK_CHECKSUM), 1
        )
        if hashlib.file_digest(file, lambda: hashlib.sha256(blank)).hexdigest() != digest:
            raise ValueError("it is damaged: its checksum does not match")


def _checksum_entry(digest: str) -> bytes:
    return f'"sha256":"{digest}"'.encode()


def checksum(path: Path) -> str:
    """Returns the file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json_lines(
    path: str | os.PathLike[str], *, lists: bool = False
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each line's number and object. Accepts CRLF, a byte-order mark and blank lines.

    A line holds at most `MAX_LINE_BYTES`, and is no deeper than Python's recursion limit. With
    `lists`, it may also be a list of objects.
    """
    with Path(path).open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            with blame_line(path, number):
                records = _parse_line(line, lists=lists)
            yield from ((number, record) for record in records)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one object, under the same limits as a line."""
    with path.open("rb") as file:
        try:
            return next(iter(_parse_line(file.read(MAX_LINE_BYTES + 1))), {})
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}") from None


def write_json(path: Path, content: Any, **options: Any) -> None:
    with replace_atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=2, **options) + "\n", encoding="utf-8")


@contextmanager
def blame_line(path: str | os.PathLike[str], number: int) -> Iterator[None]:
    """Puts the file and line number in front of any `ValueError` from the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}, line {number}: {error}") from None


def _parse_line(line: bytes, *, lists: bool = False) -> list[dict[str, Any]]:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("the file is UTF-16; save it as UTF-8")
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return []
        record = json.loads(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        if text in ("[", "{", "[{"):
            raise ValueError(
                "the JSON is spread over several lines; write one whole object on each line, as "
                "`jq -c '.[]'` does for an array"
            ) from None
        raise ValueError(
            f"not valid JSON ({error.msg}, column {error.colno}); a line must hold one whole object"
        ) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    records = record if lists and isinstance(record, list) and record else [record]
    if not all(isinstance(one, dict) for one in records):
        raise ValueError(f"holds a {type(record).__name__}; each line must hold one JSON object")
    return records
