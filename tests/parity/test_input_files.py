import json
import zipfile
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import parity
from parity._core import input_files


def test_pytrees_values_and_dtypes_come_back(tmp_path):
    path = tmp_path / "case"
    half = np.array([1.5, -2], ml_dtypes.bfloat16)
    record = namedtuple("Pair", "first second")(None, "text")
    parity.save_inputs(path, {3: [half, (0.5, True)]}, parity.Constant(np.array(1j)), record)
    nest, constant, loaded = parity.load_inputs(path)
    assert (nest[3][0].dtype, nest[3][0].tolist(), nest[3][1]) == (
        half.dtype,
        [1.5, -2],
        (0.5, True),
    )
    assert (constant.value, loaded._asdict()) == (1j, record._asdict())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpys_files_load_in_saved_order_or_by_parameter_name(tmp_path, save):
    save(tmp_path / "plain.npz", *np.arange(12))
    assert parity.load_inputs(tmp_path / "plain.npz") == tuple(range(12))
    save(tmp_path / "named.npz", w=1, x=0)
    assert parity.load_inputs(tmp_path / "named.npz", ["x", "w", "bias"]) == (0, 1)


def test_a_gap_in_the_named_arguments_is_refused(tmp_path):
    np.savez(tmp_path / "named.npz", x=0, bias=1)
    with pytest.raises(ValueError, match="has no 'w'"):
        parity.load_inputs(tmp_path / "named.npz", ["x", "w", "bias"])


def truncated(path):
    np.savez(path, np.arange(100))
    path.write_bytes(path.read_bytes()[:200])


def other_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: np.savez(path, np.array([{}])), "need pickle"),
        (lambda path: np.savez(path, words=np.array(["a"])), "words has dtype"),
        (lambda path: path.write_text("1,2,3"), "not an .npz or .npy"),
        (lambda path: np.savez_compressed(path, np.zeros(10_000)), "exceeds the limit"),
        (lambda path: np.savez(path, __gradtwin__=json.dumps({"format_version": 9})), "version 9"),
        (lambda path: np.savez(path, __gradtwin__="[" * 5000), "is damaged"),
        (truncated, "cannot be read"),
        (other_archive, "does not hold NumPy arrays"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, monkeypatch, write, message):
    monkeypatch.setattr(input_files, "MAX_BYTES", 50_000)
    write(tmp_path / "bad.npz")
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        parity.load_inputs(tmp_path / "bad.npz")
