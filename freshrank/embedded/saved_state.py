"""What `replay --state` keeps: for the next replay, or to warm-start a deployment."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from freshrank.config import Settings
from freshrank.core.training import checkpoint
from freshrank.embedded.shell import Embedded
from freshrank.errors import FreshrankError
from freshrank.messages import Attributes
from freshrank.state.folder import REPLAYS, claim
from freshrank.state.items.catalogue import Catalogue


class Log(Protocol):
    """What tells whether a log has been learned already."""

    @property
    def digest(self) -> str: ...

    @property
    def span(self) -> tuple[int, int]: ...


_POINTER = "replays.json"

Content = TypeVar("Content")


class Saved(msgspec.Struct):
    """Names the one whole generation in a state folder."""

    generation: int = 0  # none yet
    checksum: str = ""  # of the checkpoint
    logs: list[str] = []  # their digests
    last_row_ms: int = 0


class Generation(NamedTuple):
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

    def read_items(self) -> dict[str, Attributes]:
        """The catalogue, which no checkpoint holds."""
        return _read_json(self.folder / "items.json", dict[str, Attributes])

    def write_items(self, items: Mapping[str, Attributes]) -> None:
        (self.folder / "items.json").write_bytes(msgspec.json.encode(dict(items)))

    def check_users(self) -> None:
        """RocksDB would take a missing folder for a new, empty store."""
        if not (self.users / "CURRENT").exists():
            raise _damaged(self.users, "it is missing")


def read_saved(state: Path) -> Saved:
    return _read_json(state / _POINTER, Saved) if (state / _POINTER).exists() else Saved()


@contextmanager
def engine_for(settings: Settings, log: Log, items: Mapping[str, Attributes]) -> Iterator[Embedded]:
    """With `--state`, work on a copy, so that a replay that fails leaves the state as it was."""
    with ExitStack() as stack:
        if settings.state is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="freshrank-")))
            catalogue = Catalogue.of(items, settings.max_catalogue)
            yield stack.enter_context(Embedded(settings, scratch, catalogue))
            return

        folder = stack.enter_context(claim(settings.state, REPLAYS))
        saved = read_saved(folder)
        old, new = (Generation.numbered(folder, saved.generation + step) for step in (0, 1))
        shutil.rmtree(new.folder, ignore_errors=True)
        if saved.generation:
            old.check_users()
            shutil.copytree(old.users, new.users)
            items = {**old.read_items(), **items}
        with Embedded(settings, new.users, Catalogue.of(items, settings.max_catalogue)) as engine:
            if saved.generation:
                checkpoint.restore(engine.trainer, str(old.checkpoint), saved.checksum)
                _check_continues(log, settings, saved)
            yield engine
            engine.save_users()
        new.write_items(items)
        checksum = checkpoint.save(engine.trainer, str(new.checkpoint))
        updated = Saved(saved.generation + 1, checksum, [*saved.logs, log.digest], log.span[1])
        (new.folder / _POINTER).write_bytes(msgspec.json.encode(updated))
        (new.folder / _POINTER).replace(folder / _POINTER)
        shutil.rmtree(old.folder, ignore_errors=True)


def _check_continues(log: Log, settings: Settings, saved: Saved) -> None:
    if log.digest in saved.logs or log.span[0] < saved.last_row_ms:
        raise FreshrankError(
            f"{settings.state} has already learned this log or later events, which would leak "
            "into the predictions; replay a later log, or choose another --state"
        )


def _read_json(path: Path, kind: type[Content]) -> Content:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except OSError as error:
        raise _damaged(path, str(error.strerror)) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, reason: str) -> FreshrankError:
    return FreshrankError(
        f"cannot read {path}: {reason}. Copy the whole folder again, or replay into a new --state."
    )
