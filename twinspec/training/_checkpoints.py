"""A folder of checkpoints, each of which is written atomically."""

import dataclasses
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from twinspec.checks import check_format, check_integer
from twinspec.files import PARTIAL, checksum, read_json, remove_partials, write_json

FORMAT = "gradtwin checkpoint"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"

# A folder cannot be replaced in one step, so the old one has this suffix until the new one is there.
_REPLACED = ".replaced"
_NAME = re.compile(rf"step-(\d+)(?:\{_REPLACED})?")


class OtherSideError(ValueError):
    """The checkpoint is the other framework's."""


class CheckpointFolder:
    """Everything about checkpoints but their arrays, which the framework's library writes and reads.

    Args:
        settings: JSON data that a run must repeat in order to resume.
        side: "torch" or "jax".
        on_rank_zero: Calls a function on the first rank, and returns or raises the same on all.

    Attributes:
        published: The checkpoint that `save` has made, also if it was interrupted after that.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Mapping[str, Any] | None,
        side: str,
        on_rank_zero: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._path = Path(path).absolute()
        self._lock = filelock.FileLock(self._path / ".lock", blocking=False)
        self._side = side
        self.published: Path | None = None
        self._on_rank_zero = on_rank_zero
        self._settings = json.loads(json.dumps(dict(settings or {}), default=_to_json))

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        write: Callable[[Path], object],
        keep: int,
        *,
        previous: Path | None = None,
    ) -> Path:
        """`write` fills a folder with the arrays, on all ranks. `state` goes into the manifest.

        `previous` is the checkpoint that this run last saved or resumed. Only that one may be replaced.
        """
        check_integer("keep", keep, 1)
        final = self._path / f"step-{step:08d}"
        partial = None
        try:
            with self._explain_os_error(step):
                partial = self._on_rank_zero(lambda: self._begin(step, previous))
                write(partial / "arrays")
                content = {"step": step, "state": state}
                self._on_rank_zero(lambda: self._commit(partial, final, content))
            self._on_rank_zero(lambda: self._prune(keep, partial))
            self.published = final
        except BaseException:
            self.published = final if partial and final.is_dir() else None
            raise
        finally:
            self._unlock()
        return final

    def latest(self) -> tuple[Path, dict[str, Any]] | None:
        """The arrays and the manifest of the newest intact checkpoint, or None if none was ever saved."""
        found: tuple[Path, dict[str, Any]] | None = self._on_rank_zero(self._latest)
        return found

    def _folders(self) -> list[tuple[int, Path]]:
        """Newest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self._path.glob("step-*"))
        found = ((int(match[1]), path) for match, path in matches if match)
        return sorted(found, key=lambda item: (-item[0], item[1]))

    def _latest(self) -> tuple[Path, dict[str, Any]] | None:
        if self._path.is_file() or (self._path / "arrays").is_dir():
            raise ValueError(
                f"{self._path} is not a folder of checkpoints; pass the one that holds step-N"
            )
        damaged: dict[Path, str] = {}
        for _, folder in self._folders():
            try:
                manifest = _read_manifest(folder)
                _verify(folder, manifest)
            except _Damaged as damage:
                damaged[folder] = f"the checkpoint {folder} is damaged: {damage}"
                continue
            self._check_settings(folder, manifest)
            for path, message in damaged.items():
                new_name = tempfile.mkdtemp(prefix=f"damaged-{path.name}-", dir=self._path)
                path.replace(new_name)
                warnings.warn(
                    f"{message}. It is now {new_name}; resuming from {folder.name}", stacklevel=1
                )
            return folder / "arrays", manifest
        if damaged:
            raise ValueError("; ".join(damaged.values()) + ". There is no whole one to resume from")
        return None

    def _check_settings(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        if manifest["side"] != self._side:
            raise OtherSideError(
                f"{folder} was saved by the {manifest['side']} side, not by {self._side}; resume it "
                "there, and move the run with parity.copy_run"
            )
        old, new = manifest["settings"], self._settings
        changes = [
            f"{name} was {old.get(name)!r} and is now {new.get(name)!r}"
            for name in sorted(old.keys() | new.keys())
            if json.dumps(old.get(name), sort_keys=True)
            != json.dumps(new.get(name), sort_keys=True)
        ]
        if changes:
            raise ValueError(
                f"{folder} is from other settings: {'; '.join(changes)}. "
                "Repeat those, or use another folder"
            )

    def _begin(self, step: int, previous: Path | None) -> Path:
        """Take the lock, and make the temporary folder."""
        self._path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"step {step} was not saved, since another run is saving in {self._path}; "
                "give each run a folder of its own"
            ) from None
        if folders := self._folders():
            newest_step, newest = folders[0]
            from_another_run = (
                previous is not None
                and previous.parent == self._path
                and previous.name < newest.name
            )
            is_again = newest_step == step and previous == newest
            if (newest_step >= step and not is_again) or from_another_run:
                raise ValueError(
                    f"step {step} was not saved, since {newest} is there already; "
                    "resume from it, or use another folder"
                )
        remove_partials(self._path)
        # Not `mkdtemp`, whose folder would let nobody else read the checkpoint.
        partial = self._path / f"{PARTIAL}-{uuid.uuid4().hex}"
        partial.mkdir()
        return partial

    def _unlock(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):  # Windows keeps an open file
                Path(self._lock.lock_file).unlink()
            self._lock.release()

    def _commit(self, partial: Path, final: Path, content: Mapping[str, Any]) -> None:
        paths = sorted(partial.rglob("*"))
        files = {
            path.relative_to(partial).as_posix(): checksum(path) for path in paths if path.is_file()
        }
        manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "side": self._side}
        manifest |= {**content, "settings": self._settings, "files": files}
        write_json(partial / MANIFEST, manifest | {"sha256": _manifest_hash(manifest)})
        for path in *paths, partial:
            _fsync(path)
        if final.exists():
            shutil.rmtree(old := final.with_suffix(_REPLACED), ignore_errors=True)
            final.rename(old)
        partial.rename(final)
        _fsync(self._path)

    def _prune(self, keep: int, partial: Path) -> None:
        folders = self._folders()
        by_step = dict(reversed(folders))  # without the replaced ones that have a successor
        kept = [by_step[step] for step in sorted(by_step)[-keep:]]
        for folder in (folder for _, folder in folders if folder not in kept):
            if folder.is_symlink():
                folder.unlink()
            else:  # renamed first, so that a kill leaves no half of it under a checkpoint's name
                shutil.rmtree(folder.replace(partial))
        self._unlock()  # here, so that it is free by the time any rank returns

    @contextmanager
    def _explain_os_error(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = self._on_rank_zero(self._clean_up)
            raise OSError(
                f"step {step} could not be saved in {self._path}: {error}. {advice}"
            ) from error

    def _clean_up(self) -> str:
        existing = next(path for path in (self._path, *self._path.parents) if path.exists())
        free = shutil.disk_usage(existing).free
        if self._lock.is_locked:
            remove_partials(self._path)
        self._unlock()
        kept = [
            f" The last good checkpoint, {folder.name}, is kept."
            for _, folder in self._folders()[:1]
        ]
        return f"The disk had {free / 2**20:.1f} MiB free.{''.join(kept)}"


class _Damaged(Exception):
    pass


def _to_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"settings holds {value!r}, which is not JSON data; pass it as a string or a list"
    )


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = read_json(folder / MANIFEST)
    except FileNotFoundError:
        raise _Damaged(f"{MANIFEST} is missing") from None
    except ValueError as error:
        raise _Damaged(error) from None
    if manifest.pop("sha256", None) != _manifest_hash(manifest):
        raise _Damaged(f"{MANIFEST} has changed since it was saved")
    check_format(manifest, FORMAT, FORMAT_VERSION)
    return manifest


def _verify(folder: Path, manifest: Mapping[str, Any]) -> None:
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file():
            raise _Damaged(f"{name} is missing")
        if checksum(folder / name) != digest:
            raise _Damaged(f"{name} has changed since it was saved")


def _manifest_hash(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _fsync(path: Path) -> None:
    if os.name == "posix":  # Windows opens no folders
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def describe_run(model: Any, parts: Iterable[str]) -> dict[str, str]:
    """A model's settings, and which other parts there are. Defaults are left out, so more can be added."""
    found = {f"the {name}": "there" for name in parts}
    for settings in getattr(model, "settings", None), model.training_settings:
        for field in dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ():
            if (value := getattr(settings, field.name)) not in (field.default, {}):
                found[f"the setting {field.name}"] = json.dumps(value, sort_keys=True, default=str)
    return found


def check_same_run(
    saved: Mapping[str, str], current: Mapping[str, str], origin: str = "the checkpoint"
) -> None:
    """Both describe a run's parts and arrays, by name."""
    for name in sorted(saved.keys() | current.keys()):
        if saved.get(name) != current.get(name):
            raise ValueError(
                f"{origin} is from another kind of run: {name} was "
                f"{saved.get(name, 'absent')}, and is now {current.get(name, 'absent')}"
            )
