import json
import os
import threading

import numpy as np
import pytest
import safetensors.numpy

from twinspec import files


def test_two_writers_of_one_file_do_not_share_a_temporary_name(tmp_path):
    path = tmp_path / "file"
    with files.replace_atomically(path) as first:
        first.write_text("first")
        with files.replace_atomically(path) as second:
            second.write_text("second")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("first", [path])


def test_a_link_is_written_through_and_the_file_keeps_its_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to("real")
    files.write_json(link, [1])
    assert link.is_symlink()
    assert (json.loads(real.read_text()), real.stat().st_mode & 0o777) == ([1], 0o640)


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    files.write_json(pipe, [1])
    reader.join(30)
    assert (pipe.is_fifo(), list(map(json.loads, received))) == (True, [[1]])


def test_a_flip_of_any_byte_of_a_sealed_files_arrays_is_noticed(tmp_path):
    path, arrays = tmp_path / "file", {"x": np.arange(4.0)}
    notes = {"format": "x", "format_version": "1"}
    files.write_sealed(path, lambda notes: safetensors.numpy.save(arrays, notes), notes)
    with files.read_sealed(path, "numpy", "x", 1) as (found, _):
        np.testing.assert_array_equal(found["x"], arrays["x"])
    data = path.read_bytes()
    for at in (data.index(b"F64"), *range(len(data) - 32, len(data))):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with (
            pytest.raises(ValueError, match="cannot be read"),
            files.read_sealed(path, "numpy", "x", 1),
        ):
            pass
