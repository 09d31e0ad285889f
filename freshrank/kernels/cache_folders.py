"""The folders that keep compiled kernels. Loading one runs code, so no other user may write it.

An entry is a folder of Numba's files for one kernel, named by all that they depend on and sealed
with their checksum. So any number of processes and versions can share a folder.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numba

KEPT_SECONDS = 30 * 86_400  # since an entry's last use
KEPT_BYTES = 1 << 30
NEEDED_BYTES = 32 << 20  # free, for all the kernels
_SUFFIX = ".numba"
_SEAL = "checksum"

_log = logging.getLogger(__name__)


def writable() -> Path | None:
    """The folder that new entries go to."""
    return _folders()[-1] if _folders() else None


def entry(name: str) -> Path:
    """Where an entry belongs in the writable folder. What is there on return is safe to load.

    One that only a read-only folder has is copied, since Numba may need to add to it.
    """
    *read_only, path = (folder / (name + _SUFFIX) for folder in _folders())
    if _is_sound(path):
        os.utime(path)
    elif (source := next(filter(_is_sound, read_only), None)) or path.exists():
        with writing(path):
            if source and not (path / _SEAL).exists():
                for file in source.iterdir():
                    shutil.copyfile(file, path / file.name)
    return path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Hold an entry against other processes, emptied if it is unsound, and seal it afterwards."""
    with _locked(path.parent):
        _prune(path.parent)
        if not _is_sound(path):
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(0o700)
        yield
        (path / _SEAL).write_bytes(_checksum(path))
        for file in path.iterdir():
            file.chmod(0o600)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(0o700, parents=True, exist_ok=True)  # a cleaner of /tmp may have been here
    if not _is_private(folder.stat()):
        raise PermissionError(f"another user can write to {folder}, which keeps compiled kernels")
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@cache
def _folders() -> list[Path]:
    """The private ones among the candidates, up to the first that can be written; else none."""
    found = []
    for folder in _candidates():
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private(folder.stat()):
                _log.warning(
                    "Kernels are not kept in %s, since another user can write there.", folder
                )
                continue
            found.append(folder)
            with _locked(folder):
                if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > NEEDED_BYTES:
                    return found
    _log.warning(
        "Compiled kernels cannot be kept, so each start compiles them again. "
        "Set NUMBA_CACHE_DIR to a folder that this user can write, on a disk that is not full."
    )
    return []


def _candidates() -> list[Path]:
    chosen = getattr(numba.config, "CACHE_DIR", "")
    folders = [Path(chosen, "freshrank").absolute()] if chosen else []
    with suppress(RuntimeError):  # a user may have no home
        usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        caches = Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser()
        folders.append(caches / "freshrank" / "kernels")
    with suppress(FileNotFoundError):
        folders.append(Path(tempfile.gettempdir(), f"freshrank-kernels-{os.geteuid()}"))
    return [folder for folder in folders if folder.is_absolute()]


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def _is_sound(path: Path) -> bool:
    """Whether an entry is there, whole, and closed to other users."""
    try:
        is_private = all(_is_private(one.stat()) for one in (path, *path.iterdir()))
        return is_private and (path / _SEAL).read_bytes() == _checksum(path)
    except OSError:
        return False


def _checksum(path: Path) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    for file in sorted(path.iterdir()):
        if file.name != _SEAL:
            checksum.update(file.name.encode() + file.read_bytes())
    return checksum.digest()


@cache  # once in a process
def _prune(folder: Path) -> None:
    total = 0
    entries = [(path.stat().st_mtime, path) for path in folder.glob("*" + _SUFFIX)]
    for used, path in sorted(entries, reverse=True):
        total += sum(file.stat().st_size for file in path.iterdir())
        if total > KEPT_BYTES or used < time.time() - KEPT_SECONDS:
            shutil.rmtree(path, ignore_errors=True)
