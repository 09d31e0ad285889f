"""Where checkpoints are kept, and which of them are worth keeping."""

import logging
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from fsspec.implementations.local import LocalFileSystem

from freshrank.config import Settings
from freshrank.core.fingerprint import with_lost_rankers, worth_setting_aside
from freshrank.core.training import checkpoint
from freshrank.core.training.stored import Earlier, Stored, UnreadableError
from freshrank.streams.topics.trainer_report import CheckpointName

RESUMABLE = 3  # the newest, from any of which a trainer can go on without losing an example
# For rollbacks, the first checkpoint of the last two spans of each of these lengths also stays.
SPANS_MS = (600_000, 3_600_000, 86_400_000)
_UNDO_MS = 7 * 86_400_000  # for a change of settings; not for ever, as it may hold erased users

_OWN_FILE = re.compile(r"\d{10}-\d{13}\.safetensors")
_log = logging.getLogger(__name__)


def worth_keeping(names: list[CheckpointName]) -> list[CheckpointName]:
    """`names` has the oldest first. Those kept only for rollbacks lose their cursors."""
    last = names[-1]
    names = [
        name
        if name.replaced_ms or name.fingerprint == last.fingerprint
        else msgspec.structs.replace(name, replaced_ms=last.written_ms)
        for name in names
    ]
    older, newest = names[:-RESUMABLE], names[-RESUMABLE:]
    good = [name for name in names if not name.held]  # no rollback returns to a held one
    pinned = {name.url for name in good[-1:]}
    for span_ms in SPANS_MS:
        first_of_span = {name.written_ms // span_ms: name.url for name in reversed(good)}
        pinned |= set(list(first_of_span.values())[:2])
    replaced = [n for n in good if n.replaced_ms and last.written_ms - n.replaced_ms < _UNDO_MS]
    aside = worth_setting_aside([name.fingerprint for name in replaced], last.fingerprint)
    pinned |= {replaced[index].url for index in aside}
    recent = [name for name in good if last.written_ms - name.written_ms < _UNDO_MS]
    pinned |= {recent[n].url for n in with_lost_rankers([n.rankers for n in recent], last.rankers)}
    return [name.for_rollback_only() for name in older if name.url in pinned] + newest


class CheckpointStore:
    """The folder or URL in which a deployment's trainers keep their checkpoints."""

    def __init__(self, settings: Settings, folder: Path, deployment: str) -> None:
        self._root = str(folder / "checkpoints")
        if settings.checkpoints:
            system, path = checkpoint.locate(settings.checkpoints)
            root = path if isinstance(system, LocalFileSystem) else settings.checkpoints
            self._root = f"{root.rstrip('/')}/{deployment}"

    def new_url(self, version: int, written_ms: int) -> str:
        return f"{self._root}/{version:010d}-{written_ms:013d}.safetensors"

    def find(self, name: CheckpointName) -> str:
        """Where it was written or, if it has been moved here since, here."""
        here = f"{self._root}/{_file_name(name.url)}"
        return here if here == name.url or _exists(here) else name.url

    def load(self, name: CheckpointName) -> Stored:
        return checkpoint.load(self.find(name), name.checksum)

    def earlier(self, names: list[CheckpointName]) -> list[Earlier]:
        """Those from which a part of the model may be brought back."""
        return [
            Earlier(one.fingerprint, partial(self.load, one), one.rankers)
            for one in names
            if not one.held
        ]

    def newest(self, names: list[CheckpointName]) -> tuple[CheckpointName, Stored]:
        """Load the newest that is whole, or raise what is wrong with the newest of all."""
        problems = []
        for name in reversed(names):
            try:
                stored = self.load(name)
            except UnreadableError as error:
                problems.append(error)
            else:
                for problem in problems:
                    _log.error("Going on from an older checkpoint, and losing nothing: %s", problem)
                return name, stored
        if problems:
            raise problems[0]
        raise UnreadableError("Kafka no longer holds the examples that follow any")

    def whole(self, names: list[CheckpointName]) -> list[CheckpointName]:
        """Those that this process can read."""
        found = []
        for name in names:
            with suppress(UnreadableError):
                checkpoint.verified(self.find(name), name.checksum)
                found.append(name)
        return found

    def tidy(self, kept: list[CheckpointName], dropped: list[CheckpointName]) -> None:
        """Remove the dropped ones, and files that were written but never named in a commit."""
        system, root = checkpoint.locate(self._root)
        wanted = {_file_name(name.url) for name in kept}
        with suppress(OSError):
            for path in system.ls(root, detail=False):
                # A newer file may be a successor's, if this trainer was fenced a moment ago.
                name = _file_name(path)
                if _OWN_FILE.fullmatch(name) and name not in wanted and name < max(wanted):
                    system.rm_file(path)
        for one in dropped:
            with suppress(OSError):
                system, path = checkpoint.locate(one.url)
                system.rm_file(path)


def _file_name(url: str) -> str:
    return url.rpartition("/")[2]


def _exists(url: str) -> bool:
    system, path = checkpoint.locate(url)
    return bool(system.exists(path))
