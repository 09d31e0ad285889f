"""Keeps a few older checkpoints in a saved folder, so that a changed setting can be set back."""

import logging
import shutil
from pathlib import Path

import msgspec

from freshrank.core.fingerprint import Fingerprint, with_lost_rankers, worth_setting_aside
from freshrank.core.training import carry_over, checkpoint
from freshrank.core.training.trainer import Trainer

FOLDER = "earlier"
_INDEX = "index.json"
_log = logging.getLogger(__name__)


class _Kept(msgspec.Struct):
    checksum: str
    fingerprint: Fingerprint
    rankers: list[str] = []  # as in `Earlier`

    def path(self, beside: Path) -> Path:
        return beside / FOLDER / f"{Path(self.checksum).name}.safetensors"


def resume(trainer: Trainer, file: Path, checksum: str, into: Path) -> list[str]:
    """Load a new trainer from a checkpoint, and log and return what changed settings have cost.

    The checkpoints that could undo a change are copied to `into / FOLDER`, which belongs beside
    the next checkpoint. Nothing beside `file` is changed.
    """
    newest, now = checkpoint.load(str(file), checksum), trainer.bundle.fingerprint
    kept = [(one, one.path(file.parent)) for one in _read_index(file.parent / FOLDER / _INDEX)]
    kept = [(one, path) for one, path in kept if path.exists()]
    earlier = [
        checkpoint.earlier(str(path), one.checksum, one.fingerprint, one.rankers)
        for one, path in kept
    ]
    # A run of slips must not push out the model that they replaced.
    if not any(
        carry_over.warm_up_left(newest.tally, newest.fingerprint, one[0]) for one in earlier
    ):
        kept.append((_Kept(checksum, newest.fingerprint, newest.roster.sound_rankers()), file))
    notices = carry_over.restore(trainer, newest, earlier)
    for notice in notices:
        _log.warning("%s", notice)

    worth = worth_setting_aside([one.fingerprint for one, _ in kept], now)
    worth |= with_lost_rankers([one.rankers for one, _ in kept], trainer.roster.sound_rankers())
    if kept := [kept[index] for index in sorted(worth)]:
        (into / FOLDER).mkdir(parents=True, exist_ok=True)
        for one, path in kept:
            shutil.copyfile(path, one.path(into))
        (into / FOLDER / _INDEX).write_bytes(msgspec.json.encode([one for one, _ in kept]))
    return notices


def _read_index(path: Path) -> list[_Kept]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[_Kept]) if path.exists() else []
    except (OSError, ValueError) as error:
        _log.warning("Earlier models cannot be brought back, as %s is damaged: %s", path, error)
        return []
