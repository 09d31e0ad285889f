"""Where checkpoints are kept, and which of them are worth keeping."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from freshrank.config import Settings
from freshrank.core import checkpoint
from freshrank.core.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.streams.trainer_report import CheckpointName

RESUMABLE = 3  # the newest, from any of which a trainer can go on without losing an example
# For rollbacks, the first checkpoint of the last two spans of each of these lengths also stays.
SPANS_MS = (600_000, 3_600_000, 86_400_000)

_OWN_FILE = re.compile(r"\d{10}-\d{13}\.safetensors")
_log = logging.getLogger(__name__)


def worth_keeping(names: list[CheckpointName]) -> list[CheckpointName]:
    """`names` has the oldest first. Those kept only for rollbacks lose their cursors."""
    older, newest = names[:-RESUMABLE], names[-RESUMABLE:]
    firsts = set()
    for span_ms in SPANS_MS:
        first_of_span = {name.written_ms // span_ms: name.url for name in reversed(names)}
        firsts |= set(list(first_of_span.values())[:2])
    return [name.for_rollback_only() for name in older if name.url in firsts] + newest


class Shelf:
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
        return here if _exists(here) else name.url

    def check_readable(self, names: list[CheckpointName]) -> None:
        """A standby that could not take over must say so now, not when it is needed."""
        resumable = [name for name in names if name.cursors]
        if resumable and not any(_exists(self.find(name)) for name in resumable):
            raise FreshrankError(
                f"cannot read the checkpoint {resumable[-1].url}, so this process could not be the "
                "trainer. Put it back, give every trainer the same --checkpoints folder or URL, "
                "or start this process with --role worker."
            )

    def resume(self, trainer: Trainer, names: list[CheckpointName]) -> CheckpointName:
        """Load the newest that is whole, and strike any newer ones from `names`."""
        problems = []
        while names and names[-1].cursors:
            try:
                checkpoint.restore(trainer, self.find(names[-1]), names[-1].checksum)
            except checkpoint.UnreadableError as error:
                problems.append(str(error))
                names.pop()
            else:
                for problem in problems:
                    _log.error("Going on from an older checkpoint, and losing nothing: %s", problem)
                return names[-1]
        raise FreshrankError(
            f"no checkpoint can be loaded: {'; '.join(problems)}. Restore one from a backup, or "
            "start afresh with another --prefix and --state."
        )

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
