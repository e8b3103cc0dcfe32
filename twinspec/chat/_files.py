"""Reads a file of records: JSON Lines, or one JSON array."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from twinspec.files import read_json_lines

MAX_ARRAY_BYTES = 1 << 30


def read_records(path: str | os.PathLike[str]) -> Iterator[tuple[int, Any]]:
    """Yields each record with the number of the line on which it starts."""
    with Path(path).open("rb") as file:
        is_array = file.read(4096).decode("utf-8-sig", "replace").lstrip().startswith("[")
    return _read_array(Path(path)) if is_array else read_json_lines(path)


def _read_array(path: Path) -> Iterator[tuple[int, Any]]:
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{path} exceeds the limit of {MAX_ARRAY_BYTES >> 30} GiB for a JSON array; use JSON Lines"
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        count = len(json.loads(text))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: byte {error.start + 1} is not UTF-8; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}: not a valid JSON array ({error.msg})"
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    line, start, end = 1, 0, text.index("[") + 1
    decoder, value = json.JSONDecoder(), re.compile(r"[^\s,]")
    for _ in range(count):
        previous, start = start, next(value.finditer(text, end)).start()
        line += text.count("\n", previous, start)
        item, end = decoder.raw_decode(text, start)
        yield line, item
