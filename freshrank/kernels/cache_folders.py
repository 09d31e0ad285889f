"""The folders that keep compiled kernels. Loading one runs code, so no other user may write it.

An entry is one file, named by all that its content depends on and put in place whole. So any
number of processes and versions share a folder without a lock.
"""

import hashlib
import logging
import os
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from numba.core import config
from numba.misc.appdirs import user_cache_dir

KEPT_SECONDS = 30 * 86_400  # since an entry's last use
KEPT_BYTES = 1 << 30
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32

_log = logging.getLogger(__name__)


def read(name: str) -> bytes | None:
    """An entry's content, unless it is missing, damaged or open to another user."""
    for folder in _folders():
        path = folder / (name + _SUFFIX)
        with suppress(OSError), path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                continue
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, content):
                with suppress(OSError):  # the folder may be read-only
                    os.utime(file.fileno())
                return content
    return None


def write(name: str, content: bytes) -> None:
    folder = _folders()[-1] if _folders() else None
    try:
        if folder is None:
            raise OSError("there is no private folder")
        _prune(folder)
        handle, unfinished = tempfile.mkstemp(_SUFFIX, "unfinished-", folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(name, content) + content)
            Path(unfinished).replace(folder / (name + _SUFFIX))
        finally:
            Path(unfinished).unlink(missing_ok=True)
    except OSError as error:
        _warn_once(
            f"Compiled kernels cannot be kept ({error.strerror or error}), so the next start "
            "compiles them again. Set NUMBA_CACHE_DIR to a folder that this user can write."
        )


@cache
def _folders() -> list[Path]:
    """The private ones among the candidates, up to the first that can be written."""
    found = []
    for folder in _candidates():
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private(folder.stat()):
                _warn_once(f"Kernels are not kept in {folder}, since another user can write there.")
                continue
            found.append(folder)
            if os.access(folder, os.W_OK | os.X_OK):
                break
    return found


def _candidates() -> list[Path]:
    chosen = getattr(config, "CACHE_DIR", "")
    folders = [Path(chosen, "freshrank").absolute()] if chosen else []
    folders.append(Path(user_cache_dir("freshrank"), "kernels"))  # type: ignore[no-untyped-call]
    with suppress(FileNotFoundError):
        folders.append(Path(tempfile.gettempdir(), f"freshrank-kernels-{os.geteuid()}"))
    return [folder for folder in folders if folder.is_absolute()]  # a user may have no home


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


@cache  # once in a process
def _prune(folder: Path) -> None:
    entries = []
    for path in folder.glob("*" + _SUFFIX):
        with suppress(FileNotFoundError):  # another process is pruning too
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for used, size, path in sorted(entries, reverse=True):
        total += size
        if total > KEPT_BYTES or used < time.time() - KEPT_SECONDS:
            path.unlink(missing_ok=True)


@cache
def _warn_once(message: str) -> None:
    _log.warning(message)
