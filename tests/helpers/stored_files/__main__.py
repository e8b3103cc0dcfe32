"""Writes a new folder of stored files, with what using each gives in its expected.json."""

import argparse
import json
from pathlib import Path

import torch

from tests.helpers.stored_files import FORMATS, numbers

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("formats", nargs="*", help=f"by default, all of: {' '.join(FORMATS)}")
    args = parser.parse_args()
    if unknown := set(args.formats) - set(FORMATS):
        parser.error(f"there is no format {min(unknown)!r}")
    args.folder.mkdir(parents=True)
    results = {}
    for name in args.formats or FORMATS:
        torch.manual_seed(1)  # not the tests' seed, so that weights which fail to load differ
        results[name] = numbers(FORMATS[name](args.folder / name, True))
    (args.folder / "expected.json").write_text(json.dumps(results) + "\n")
