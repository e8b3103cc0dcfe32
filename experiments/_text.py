"""Real text for the experiments."""

import re
from pathlib import Path
from pydoc_data.topics import topics

MAX_TEXT_BYTES = 64 << 20


def read_text(path: Path | None) -> str:
    """Returns the file's text, or by default Python's reference manual.

    Repeated paragraphs are dropped, since one could otherwise be both trained on and held out.
    """
    if path is None:
        text = "\n\n".join(topics.values())
    elif path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    else:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path}: byte {error.start + 1} is not UTF-8; save it as UTF-8"
            ) from None
    lines = "\n".join(line.rstrip() for line in text.split("\n"))
    return "\n\n".join(dict.fromkeys(re.split(r"\n{2,}", lines.strip("\n"))))
