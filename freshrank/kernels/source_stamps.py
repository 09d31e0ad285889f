"""A hash of all the source that a module can reach: its own, and what it imports from freshrank."""

import hashlib
import re
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# Parsing each file would add a tenth of a second to every start.
_IMPORT = re.compile(r"(?:from (freshrank[\w.]*) import (\([^)]*\)|.*)|import (freshrank.*))")


@cache
def stamp(file: Path) -> str:
    """The same for every copy of the same source, whatever its place and its files' times."""
    digests = sorted(_read(one)[0] for one in reached_from(file))
    return hashlib.sha256(b"".join(digests)).hexdigest()


def reached_from(file: Path) -> set[Path]:
    reached, waiting = {file}, [file]
    while waiting:
        new = _read(waiting.pop())[1] - reached
        reached |= new
        waiting += new
    return reached


@cache
def _read(file: Path) -> tuple[bytes, set[Path]]:
    """A file's hash, and the files that it imports."""
    source = file.read_bytes()
    modules = []
    for package, members, plain in _IMPORT.findall(source.decode()):
        modules += re.findall(r"freshrank[\w.]*", package or plain)
        if package and _file_of(package) == _folder_of(package) / "__init__.py":
            modules += [f"{package}.{member}" for member in re.findall(r"\w+", members)]
    digest = hashlib.sha256(file.name.encode() + b"\0" + source).digest()
    return digest, set(filter(None, map(_file_of, modules)))


@cache
def _folder_of(module: str) -> Path:
    return _ROOT.joinpath(*module.split("."))


@cache
def _file_of(module: str) -> Path | None:
    folder = _folder_of(module)
    return next(filter(Path.is_file, (folder / "__init__.py", folder.with_suffix(".py"))), None)
