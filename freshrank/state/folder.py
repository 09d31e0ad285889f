"""The `--state` folder: used by one process at a time, and for one deployment only."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from freshrank.errors import FreshrankError

REPLAYS = "replays"  # the owner of a folder that `replay --state` wrote


@contextmanager
def claim(folder: Path, owner: str) -> Iterator[Path]:
    """Lock the folder, and refuse it if it holds the state of any other owner.

    A replay's folder is let through for anyone, who may then `adopt` it.
    """
    folder = folder.absolute()
    lock, label = FileLock(folder / "lock", timeout=0), folder / "owner"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise FreshrankError(
            f"another freshrank process is using {folder}; give each its own --state"
        ) from error
    except OSError as error:
        raise FreshrankError(f"cannot use {folder} for state: {error.strerror}") from error
    try:
        if not label.exists():
            adopt(folder, owner)
        if (found := label.read_text(encoding="utf-8")) not in (owner, REPLAYS):
            raise FreshrankError(
                f"{folder} holds the state of {found}, not of {owner}; choose another --state"
            )
        yield folder
    finally:
        lock.release()


def holds_replay(folder: Path) -> bool:
    return (folder / "owner").read_text(encoding="utf-8") == REPLAYS


def adopt(folder: Path, owner: str) -> None:
    """Name its owner, all or nothing. No model setting is part of that name."""
    (folder / "owner.new").write_text(owner, encoding="utf-8")
    (folder / "owner.new").replace(folder / "owner")
