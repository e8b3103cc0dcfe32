import json
import shutil
from pathlib import Path

import pytest

from tests.helpers.stored_files import FORMATS, numbers


@pytest.mark.parametrize("use", FORMATS)
@pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda x: x.name
)
def test_what_a_release_stored_opens_and_goes_on_the_same(stored, use, tmp_path):
    copy = shutil.copytree(stored, tmp_path / "copy")
    expected = json.loads((stored / "expected.json").read_text())[use.__name__]
    assert numbers(use(copy / use.__name__, False)) == pytest.approx(expected, rel=1e-4, abs=1e-6)
