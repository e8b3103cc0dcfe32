import json
import pickle
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from twinspec.distill import TeacherTopK
from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter, TeacherInfo, rewind_to_damage

INFO = TeacherInfo(model="tiny", vocab_size=50, k=3)


def sequence(seed):
    rng = np.random.default_rng(seed)
    length = 2 + seed % 4
    mass = rng.dirichlet(np.ones(4), length).astype(np.float32)
    ids = np.stack([rng.choice(50, 3, replace=False) for _ in range(length)])
    return rng.integers(50, size=length), TeacherTopK(ids, np.log(mass[:, :3]), mass[:, 3])


def write(folder, seeds, info=INFO):
    with TeacherCacheWriter(folder, info, shard_bytes=200) as writer:
        for seed in seeds:
            writer.append(*sequence(seed))


def assert_holds(cache, seeds):
    for stored, seed in zip(cache, seeds, strict=True):
        tokens, teacher = sequence(seed)
        for actual, expected in zip(
            (stored.tokens, *stored.teacher[:3]), (tokens, *teacher[:3]), strict=True
        ):
            np.testing.assert_array_equal(actual, expected)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, range(9))
    return tmp_path


def test_what_is_written_is_read_across_shards_and_processes(folder):
    cache = TeacherCache(folder, vocab_size=50)
    cache.verify()
    assert len(list(folder.glob("shard-*"))) > 2
    assert (cache.info, cache.positions) == (INFO, 30)
    assert_holds(cache, range(9))
    assert_holds([pickle.loads(pickle.dumps(cache))[-1]], [8])


def test_a_batch_is_shifted_cut_and_padded(folder):
    batch = TeacherCache(folder).batch([0, 3], length=3)
    (short, _), (long, teacher) = sequence(0), sequence(3)
    assert batch.inputs.tolist() == [[short[0], 0, 0], long[:3].tolist()]
    assert batch.labels.tolist() == [[short[1], -100, -100], long[1:4].tolist()]
    assert (
        batch.mask.tolist() == batch.teacher.present.tolist() == [[True, False, False], [True] * 3]
    )
    np.testing.assert_array_equal(batch.teacher.ids[1], teacher.ids[1:4])


def test_an_exception_loses_nothing_and_the_same_loop_resumes(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write(tmp_path, (seed + 0 // (5 - seed) for seed in range(9)))
    with pytest.raises(ValueError, match="unfinished, at 5 sequences"):
        TeacherCache(tmp_path)
    assert_holds(TeacherCache(tmp_path, allow_partial=True), range(5))
    write(tmp_path, range(9))
    assert_holds(TeacherCache(tmp_path), range(9))


@pytest.mark.parametrize("rename", range(1, 6))
@pytest.mark.slow
def test_a_writer_killed_at_any_rename_resumes(tmp_path, pytestconfig, rename):
    script = f"""
import itertools, os, signal, sys
from tests.teacher_cache.test_cache import write
renames = itertools.count(1)
def die(event, _):
    if event == "os.rename" and next(renames) == {rename}:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
write({str(tmp_path)!r}, range(9))
"""
    killed = subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, timeout=60)
    assert killed.returncode == -signal.SIGKILL
    write(tmp_path, range(9))
    assert_holds(TeacherCache(tmp_path), range(9))


@pytest.mark.parametrize(
    ("seeds", "info", "message"),
    [
        ([0, 1, 6], INFO, "other tokens for sequence 2"),
        ([0, 1], INFO, "holds 9 sequences, but only 2 came"),
        (range(9), replace(INFO, temperature=2), "temperature=1.0.*temperature=2.0"),
    ],
)
def test_resuming_from_another_source_is_refused_and_harms_nothing(folder, seeds, info, message):
    with pytest.raises(ValueError, match=message):
        write(folder, seeds, info)
    assert_holds(TeacherCache(folder), range(9))


def test_a_second_writer_is_refused(tmp_path):
    with TeacherCacheWriter(tmp_path, INFO), pytest.raises(ValueError, match="another writer"):
        write(tmp_path, [0])


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "shard-00000.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        write(tmp_path, [0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "is truncated"),
        (lambda data: bytes(20) + data[20:], "is damaged"),
        (lambda data: data[:-1] + b"\x7f", "is damaged: its checksum"),
    ],
)
def test_a_damaged_shard_is_named_and_can_be_repaired(folder, damage, message):
    shard = folder / "shard-00001.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))

    def read_everything():
        list(cache := TeacherCache(folder))
        cache.verify()

    with pytest.raises(ValueError, match=f"shard-00001.safetensors {message}"):
        read_everything()
    assert 0 < rewind_to_damage(folder) < 9
    write(folder, range(9))
    assert_holds(TeacherCache(folder), range(9))


def test_another_vocabulary_is_named(folder):
    with pytest.raises(ValueError, match="tiny with a vocabulary of 50, not 60"):
        TeacherCache(folder, vocab_size=60)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: json.dumps(fields | {"format_version": 99}), "version 99"),
        (lambda fields: json.dumps(fields | {"shards": [{}]}), "is damaged"),
        (lambda _: "[" * 100_000, "is damaged"),
    ],
)
def test_a_bad_manifest_is_named(folder, edit, message):
    manifest = folder / "manifest.json"
    manifest.write_text(edit(json.loads(manifest.read_text())))
    with pytest.raises(ValueError, match=f"manifest.json.*{message}"):
        TeacherCache(folder)


def test_repeats_are_dropped_and_short_rows_padded(tmp_path):
    with TeacherCacheWriter(tmp_path, INFO) as writer:
        writer.append([4], TeacherTopK([[7, 7]], np.log([[0.9, 0.8]]), [0.1]))
    assert TeacherCache(tmp_path)[0].teacher.ids.tolist() == [[7, -1, -1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logp": np.ones((2, 3))}, "at position 0.*not logits"),
        ({"ids": np.full((2, 3), 50)}, "50 at position 0, outside the vocabulary"),
        ({"tail_mass": np.zeros(3)}, r"tail_mass has shape \[3\]"),
    ],
)
def test_a_bad_teacher_is_not_stored(tmp_path, change, message):
    tokens, teacher = sequence(0)
    with TeacherCacheWriter(tmp_path, INFO) as writer, pytest.raises(ValueError, match=message):
        writer.append(tokens, teacher._replace(**change))
    assert len(TeacherCache(tmp_path)) == 0


def test_column_major_arrays_are_stored_as_they_read(tmp_path):
    tokens, teacher = sequence(3)
    with TeacherCacheWriter(tmp_path, INFO) as writer:
        writer.append(tokens, TeacherTopK(*map(np.asfortranarray, teacher[:3])))
    assert_holds(TeacherCache(tmp_path), [3])


@pytest.mark.parametrize("blocked", ["shard-00000.safetensors", "manifest.json"])
def test_an_append_that_fails_to_write_can_be_repeated(tmp_path, blocked, monkeypatch):
    def replace_but_for_one(source, target, replace=Path.replace):
        if target.name == blocked:
            raise OSError(f"{blocked} cannot be written")
        return replace(source, target)

    with TeacherCacheWriter(tmp_path, INFO, shard_bytes=1) as writer:
        writer.append(*sequence(0))
        with monkeypatch.context() as patched:
            patched.setattr(Path, "replace", replace_but_for_one)
            with pytest.raises(OSError, match=blocked):
                writer.append(*sequence(1))
        writer.append(*sequence(1))
    assert_holds(TeacherCache(tmp_path), [0, 1])


@pytest.mark.parametrize("probability", [0.4, 0.001], ids=["peaked", "flat"])
@pytest.mark.parametrize("ahead", [False, True], ids=["one by one", "in a batch"])
def test_a_loop_that_skips_notices_another_teacher(tmp_path, probability, ahead):
    def fill(token, count):
        texts = [[0], *([n] * 5 for n in range(1, count))]
        with TeacherCacheWriter(tmp_path, TeacherInfo(model="m", vocab_size=50, k=1)) as writer:
            missing = (text for text in texts if not writer.skip_stored(text))
            ran = []
            for text in list(missing) if ahead else missing:
                rows = [[token]], [[np.log(probability)]], [1 - probability]
                present = np.arange(len(text)) > 0
                writer.append(text, TeacherTopK(*(x * len(text) for x in rows), present))
                ran.append(text[0])
        return ran

    assert fill(7, 4) == [0, 1, 2, 3]
    assert fill(7, 6) == [1, 4, 5]
    with pytest.raises(ValueError, match="other log-probabilities for sequence 1"):
        fill(8, 8)
    assert [one.tokens[0] for one in TeacherCache(tmp_path)] == list(range(6))


def test_resuming_with_other_ids_is_refused(folder):
    tokens, teacher = sequence(0)
    with (
        pytest.raises(ValueError, match="other log-prob"),
        TeacherCacheWriter(folder, INFO) as writer,
    ):
        writer.append(tokens, teacher._replace(ids=49 - teacher.ids))


def test_a_damaged_shard_is_refused_when_it_is_first_read(folder):
    shard = sorted(folder.glob("shard-*"))[-1]
    content = bytearray(shard.read_bytes())
    content[-20] ^= 1
    shard.write_bytes(content)
    cache = TeacherCache(folder)
    assert len(cache[0].tokens) == 2
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        cache[8]
