"""The folder that `Learner.save` and `replay --state` write, and `run --state` can start from.

Each save writes a new generation in a folder of its own, and then replaces the one small file that
names it. So a save that fails, however it does, leaves the last one whole.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from freshrank.core.fit.findings import Fit
from freshrank.embedded.inbox import Waiting
from freshrank.embedded.listings import Listed
from freshrank.embedded.lists import SavedLists
from freshrank.errors import FreshrankError
from freshrank.schema.events import BEGINNING
from freshrank.state.folder import holds_replay

_POINTER = "replays.json"

Content = TypeVar("Content")


class Saved(msgspec.Struct):
    """The file that names the one whole generation in a state folder."""

    generation: int = 0  # none yet
    checksum: str = ""  # of the checkpoint
    logs: list[str] = []  # the digests of those that the next field cannot tell from a new one
    last_row_ms: int = 0
    last_step_ms: int = BEGINNING  # when the trainer last heard of anything
    settings: dict[str, Any] | None = None
    has_lists: bool = False
    waiting: int = 0  # events that were sent and not applied
    fit: Fit = msgspec.field(default_factory=Fit)


class Generation(NamedTuple):
    """The files of one save."""

    folder: Path

    @staticmethod
    def numbered(state: Path, number: int) -> "Generation":
        return Generation(state / f"replay-{number}")

    @property
    def users(self) -> Path:
        return self.folder / "users"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "trainer.safetensors"

    def read_items(self) -> Listed:
        """The catalogue, which no checkpoint holds."""
        return _read_json(self.folder / "items.json", Listed)

    def read_listing_times(self) -> dict[str, int]:
        """Format 1 kept none."""
        file = self.folder / "listing-times.json"
        return _read_json(file, dict[str, int]) if file.exists() else {}

    def write_listing_times(self, times: dict[str, int]) -> None:
        (self.folder / "listing-times.json").write_bytes(msgspec.json.encode(times))

    def read_lists(self) -> SavedLists:
        return _read_json(self.folder / "lists.json", SavedLists)

    def read_waiting(self) -> Waiting:
        return _read_json(self.folder / "waiting.json", Waiting)

    def write(self, items: Listed, lists: SavedLists, waiting: Waiting) -> None:
        for name, content in {"items": items, "lists": lists, "waiting": waiting}.items():
            (self.folder / f"{name}.json").write_bytes(msgspec.json.encode(content))

    def check_users(self) -> None:
        """RocksDB would take a missing folder for a new, empty store."""
        if not (self.users / "CURRENT").exists():
            raise _damaged(self.users, "it is missing")


def read_saved(state: Path) -> Saved:
    return _read_json(state / _POINTER, Saved) if (state / _POINTER).exists() else Saved()


def require_saved(state: Path) -> Saved:
    saved = read_saved(state)
    if (state / "owner").exists() and not holds_replay(state):
        raise FreshrankError(
            f"{state} belongs to a deployment, whose state is in Kafka; give a folder that "
            "Learner.save or replay --state wrote"
        )
    if not saved.generation:
        raise FreshrankError(
            f"nothing is saved in {state}; give a folder that Learner.save or replay --state wrote"
        )
    return saved


@contextmanager
def next_generation(state: Path, saved: Saved) -> Iterator[Generation]:
    """An empty one to fill. On leaving, `saved` is made to name it and the last one is deleted."""
    saved.generation = read_saved(state).generation + 1
    new = Generation.numbered(state, saved.generation)
    shutil.rmtree(new.folder, ignore_errors=True)
    try:
        new.folder.mkdir()
        yield new
        (new.folder / _POINTER).write_bytes(msgspec.json.encode(saved))
        for path in [*new.folder.rglob("*"), new.folder]:
            _sync(path)
    except BaseException as error:
        shutil.rmtree(new.folder, ignore_errors=True)
        if not isinstance(error, OSError):
            raise
        raise FreshrankError(
            f"cannot save in {state}: {error.strerror}. What it held is as it was; make room or "
            "fix the access, and save again."
        ) from error
    (new.folder / _POINTER).replace(state / _POINTER)
    _sync(state)
    shutil.rmtree(Generation.numbered(state, saved.generation - 1).folder, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_json(path: Path, kind: type[Content]) -> Content:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except OSError as error:
        raise _damaged(path, str(error.strerror)) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, reason: str) -> FreshrankError:
    return FreshrankError(
        f"cannot read {path}: {reason}. Copy the whole folder again, or learn into a new one."
    )
