import json
import shutil
from pathlib import Path

import pytest

from tests.helpers.stored_files import FORMATS, numbers

STORED = Path(__file__).parent / "stored"
EXPECTED = {
    folder.name: json.loads((folder / "expected.json").read_text())
    for folder in sorted(STORED.iterdir())
    if folder.is_dir()
}
HELD = [(release, name) for release, results in EXPECTED.items() for name in results]


@pytest.mark.parametrize(("release", "name"), HELD)
def test_what_a_release_stored_opens_and_goes_on_the_same(release, name, tmp_path):
    copy = shutil.copytree(STORED / release, tmp_path / "copy")
    found = numbers(FORMATS[name](copy / name, False))
    assert found == pytest.approx(EXPECTED[release][name], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("release", EXPECTED)
def test_a_folder_holds_exactly_the_formats_that_it_lists(release):
    held = {path.stem for path in (STORED / release).glob("[!.]*")}
    assert held == {"expected", *EXPECTED[release]}


def test_every_format_is_held_by_some_folder():
    assert {name for _, name in HELD} == set(FORMATS)
