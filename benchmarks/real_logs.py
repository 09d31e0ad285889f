"""A folder of real data, as `docs/logs.md` lays it out."""

from pathlib import Path

from freshrank.config import Settings
from freshrank.inputs.files import Files, read_files


def read_folder(folder: Path) -> Files:
    items, users = (folder / f"{name}.csv" for name in ("items", "users"))
    given = (file if file.exists() else None for file in (items, users))
    return read_files(min(folder.glob("log.csv*")), *given, Settings())
