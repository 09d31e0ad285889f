"""The released commit, taken out of git's history, to run beside today's code."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from filelock import FileLock

COMMIT = "990a9ff7447b0c2380229658f275e02ca69f62a1"
ROOT = Path(__file__).parents[1]
_COMMAND = "from freshrank.cli import main; main()"


def check_out():
    """Its folder. That is kept, so that its kernels are compiled only once."""
    folder = ROOT / ".pytest_cache" / f"release-{COMMIT[:7]}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            command = ["git", "archive", COMMIT, "freshrank"]
            archive = subprocess.run(command, cwd=ROOT, capture_output=True)
            assert archive.returncode == 0, "git lacks the release; run `git fetch --unshallow`"
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
                files.extractall(folder.with_suffix(".part"), filter="data")
            folder.with_suffix(".part").rename(folder)
    return folder


def program(tree, code=_COMMAND):
    """Python's arguments for running `code`, by default the command, on that tree's freshrank."""
    return "-c", f"import sys; sys.path.insert(0, {str(tree)!r})\n{code}"


def run(tree, *arguments, code=_COMMAND, **options):
    """What it prints."""
    command = [sys.executable, *program(tree, code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
