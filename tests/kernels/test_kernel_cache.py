"""Each run is a new process, on a copy of the package with one more kernel."""

import ast
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import freshrank
from freshrank.kernels import cache_folders
from freshrank.kernels.source_stamps import reached_from

PACKAGE = Path(freshrank.__file__).parent
FILES = {
    "factors.py": "FACTOR = 2\n",
    "helping.py": """
from freshrank import factors
from freshrank.kernels.jit import inlined

@inlined
def scaled(values, at):
    return factors.FACTOR * values[at]
""",
    "summing.py": """
from freshrank.helping import scaled
from freshrank.kernels.jit import kernel

@kernel
def answer(pair, values, at):
    return scaled(values, at) + pair.first
""",
    "pairing.py": """
from collections import namedtuple
PAIR = namedtuple("Pair", "first second")(first=1, second=5)
""",
}
RUN = """
import sys
import numpy as np
from freshrank.pairing import PAIR
from freshrank.summing import answer
exec(sys.argv[1])
try:
    result = answer(PAIR, np.arange(10, 20)[:2], int(sys.argv[2]))
except IndexError:
    result = "IndexError"
print(result, "loaded" if answer.stats.cache_hits else "compiled")
"""


@pytest.fixture
def copy(tmp_path):
    package = tmp_path / "one" / "freshrank"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in FILES.items():
        (package / name).write_text(text)
    return package


def run(package, *, first="", at=0, **variables):
    variables = {"NUMBA_CACHE_DIR": str(package.parents[1] / "cache"), **variables}
    command = [sys.executable, "-B", "-c", RUN, first, str(at)]
    done = subprocess.run(command, cwd=package.parent, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def edit(file, old, new):
    """As an image's layers do, it leaves the file's time as it was."""
    before = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_kernel_is_compiled_again_exactly_when_something_that_it_reaches_changes(copy, tmp_path):
    assert run(copy) == "21 compiled"
    upgraded = shutil.copytree(copy, tmp_path / "two" / "freshrank")
    edit(upgraded / "errors.py", "class", "pass\nclass")
    assert run(upgraded) == "21 loaded"
    edit(upgraded / "factors.py", "2", "3")
    assert run(upgraded) == "31 compiled"
    assert run(copy) == "21 loaded"
    edit(upgraded / "pairing.py", "first second", "second first")
    assert run(upgraded) == "31 compiled"


def test_an_upgrade_under_a_running_process_does_not_inherit_its_code(copy):
    upgrade = "open('freshrank/factors.py', 'w').write('FACTOR = 3')"
    assert run(copy, first=upgrade) == "21 compiled"
    assert run(copy) == "31 compiled"


def test_code_with_bounds_checks_is_kept_apart(copy):
    assert run(copy, at=2) == "25 compiled"
    assert run(copy, at=2, NUMBA_BOUNDSCHECK="1") == "IndexError compiled"
    assert run(copy, at=2) == "25 loaded"


def test_every_kind_of_import_in_the_package_is_followed():
    for file in PACKAGE.rglob("*.py"):
        modules = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import, which stamps do not follow"
                modules |= {node.module, *(f"{node.module}.{one.name}" for one in node.names)}
        paths = [PACKAGE.parent / module.replace(".", "/") for module in modules]
        files = {one for path in paths for one in (path.with_suffix(".py"), path / "__init__.py")}
        ours = {one for one in files if one.is_relative_to(PACKAGE) and one.exists()}
        assert ours <= reached_from(file)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The first and the second choice."""
    candidates = [tmp_path / "first", tmp_path / "second"]
    monkeypatch.setattr(cache_folders, "_candidates", lambda: candidates)
    cache_folders._folders.cache_clear()
    cache_folders._warn_once.cache_clear()
    yield candidates
    cache_folders._folders.cache_clear()


def test_entries_are_private_and_one_that_is_not_is_never_loaded(folders):
    cache_folders.write("a", b"code")
    [entry] = folders[0].iterdir()
    assert (folders[0].stat().st_mode | entry.stat().st_mode) & 0o077 == 0
    assert cache_folders.read("a") == b"code"
    entry.chmod(0o620)
    assert cache_folders.read("a") is None


@pytest.mark.parametrize("mode", [0o770, 0o1777])
def test_a_folder_that_others_can_write_is_passed_over(folders, mode, caplog):
    cache_folders.write("a", b"code")
    folders[0].chmod(mode)
    cache_folders._folders.cache_clear()
    assert cache_folders.read("a") is None
    assert f"{folders[0]}, since another user can write there" in caplog.text
    cache_folders.write("a", b"new code")
    assert cache_folders.read("a") == b"new code"
    assert len(list(folders[1].iterdir())) == 1


def test_what_belongs_to_another_user_is_not_private():
    def owned_by(user):
        return os.stat_result((0o100600, 0, 0, 1, user, 0, 0, 0, 0, 0))

    assert cache_folders._is_private(owned_by(os.geteuid()))
    assert not cache_folders._is_private(owned_by(os.geteuid() + 1))


def test_a_damaged_or_renamed_entry_counts_as_missing(folders):
    cache_folders.write("a", b"code")
    [entry] = folders[0].iterdir()
    shutil.copy(entry, entry.with_stem("b"))
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (cache_folders.read("a"), cache_folders.read("b")) == (None, None)


def test_with_nowhere_to_write_it_warns_once(folders, caplog):
    for folder in folders:
        folder.touch()
    cache_folders.write("a", b"code")
    cache_folders.write("b", b"code")
    assert cache_folders.read("a") is None
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_entries_go_when_unused_for_long_or_when_there_are_too_many(folders, monkeypatch):
    def kept_after_a_write():
        cache_folders._prune.cache_clear()
        cache_folders.write("new", b"code")
        return {entry.stem for entry in folders[0].iterdir()}

    for name, days in {"stale": 31, "used": 40, "older": 20, "recent": 10}.items():
        cache_folders.write(name, b"code")
        os.utime(folders[0] / f"{name}.kernel", (time.time() - days * 86_400,) * 2)
    cache_folders.read("used")
    assert kept_after_a_write() == {"new", "used", "recent", "older"}
    monkeypatch.setattr(cache_folders, "KEPT_BYTES", 3 * (folders[0] / "new.kernel").stat().st_size)
    assert kept_after_a_write() == {"new", "used", "recent"}


def test_a_reader_never_misses_an_entry_that_others_are_writing(folders):
    content = os.urandom(1 << 20)

    def write_and_read(_):
        cache_folders.write("a", content)
        return cache_folders.read("a") == content

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(write_and_read, range(64)))
    assert len(list(folders[0].iterdir())) == 1
