"""A preset chooses `history` for a new model. One that is stored keeps the length that it has."""

from pathlib import Path

from freshrank.config import Settings
from freshrank.config.reading import is_given
from freshrank.core.training import checkpoint
from freshrank.embedded.saved_state import Generation, read_saved


def is_from_preset(settings: Settings) -> bool:
    return settings.preset == "paper" and not is_given(Settings, "history")


def with_history_of(shape: dict[str, str], settings: Settings) -> Settings:
    return settings.model_copy(update={"history": int(shape.get("history", settings.history))})


def shape_of_replay(folder: Path) -> dict[str, str]:
    """Empty if no replay is kept there, as after a warm start has taken it."""
    saved = read_saved(folder)
    file = Generation.numbered(folder, saved.generation).checkpoint
    return checkpoint.load(str(file), saved.checksum).fingerprint if file.exists() else {}
