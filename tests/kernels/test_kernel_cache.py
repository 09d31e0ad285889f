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
from freshrank.kernels.jit import kernel
from freshrank.kernels.source_stamps import reached_from

PACKAGE = Path(freshrank.__file__).parent
FILES = {
    "kernels/factors.py": "FACTOR = 2\n",
    "helping.py": """
from freshrank.kernels import factors
from freshrank.kernels.jit import inlined

@inlined
def scaled(values, at):
    return factors.FACTOR * values[at]
""",
    "summing.py": """
from freshrank.helping import scaled
from freshrank.kernels.jit import kernel
from freshrank.pairing import PAIR

@kernel
def answer(pair, values, at):
    return scaled(values, at) + pair.first
""",
    "pairing.py": """
from collections import namedtuple
Pair = namedtuple("Pair", "first second")
PAIR = Pair(first=1, second=5)
""",
}
DAYS_UNUSED = {"stale": 31, "used": 40, "older": 20, "recent": 10}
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
    edit(upgraded / "kernels/factors.py", "2", "3")
    assert run(upgraded) == "31 compiled"
    assert run(copy) == "21 loaded"
    edit(upgraded / "pairing.py", "first second", "second first")
    assert run(upgraded) == "31 compiled"


def test_an_upgrade_under_a_running_process_does_not_inherit_its_code(copy):
    upgrade = "open('freshrank/kernels/factors.py', 'w').write('FACTOR = 3')"
    assert run(copy, first=upgrade) == "21 compiled"
    assert run(copy) == "31 compiled"


def test_a_named_tuple_that_the_kernel_does_not_reach_is_refused(copy):
    edit(copy / "summing.py", "from freshrank.pairing import PAIR", "")
    with pytest.raises(AssertionError, match=r"summing must import that from freshrank\.pairing"):
        run(copy)


def test_a_damaged_kernel_is_compiled_again(copy, tmp_path):
    run(copy)
    [code] = tmp_path.glob("cache/freshrank/*/*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert (run(copy), run(copy)) == ("21 compiled", "21 loaded")


def test_other_numba_code_in_the_process_keeps_numbas_own_ways(copy, tmp_path):
    own = "import numba\n@numba.njit(cache=True)\ndef own():\n    return min(3, 4)\n"
    (copy.parent / "theirs.py").write_text(own)
    check = "from theirs import own; assert own() == 3 and 'freshrank' not in own.inspect_llvm(())"
    assert run(copy, first=check + "; import gc; assert gc.isenabled()") == "21 compiled"
    [index] = tmp_path.rglob("theirs.own-*.nbi")
    assert index.parents[1] == tmp_path / "cache"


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
    yield candidates
    cache_folders._folders.cache_clear()


def write(name, content):
    entry = cache_folders.entry(name)
    with cache_folders.writing(entry):
        (entry / "code").write_bytes(content)
    return entry


def read(name):
    file = cache_folders.entry(name) / "code"
    return file.read_bytes() if file.exists() else None


def test_entries_are_private_and_one_that_is_not_is_never_loaded(folders):
    entry = write("a", b"code")
    assert all(one.stat().st_mode & 0o077 == 0 for one in (folders[0], entry, entry / "code"))
    assert read("a") == b"code"
    (entry / "code").chmod(0o620)
    assert read("a") is None


@pytest.mark.parametrize("mode", [0o770, 0o1777])
def test_a_folder_that_others_can_write_is_passed_over(folders, mode, caplog):
    write("a", b"code")
    folders[0].chmod(mode)
    cache_folders._folders.cache_clear()
    assert read("a") is None
    assert f"{folders[0]}, since another user can write there" in caplog.text
    assert write("a", b"new code").parent == folders[1]
    assert read("a") == b"new code"


def test_entries_of_a_read_only_folder_are_used_and_added_to_elsewhere(folders, monkeypatch):
    installed = write("a", b"code")
    monkeypatch.setattr(os, "access", lambda folder, _: folder != folders[0])  # root ignores modes
    cache_folders._folders.cache_clear()
    assert read("a") == b"code"
    assert write("a", b"more code").parent == folders[1]
    assert (read("a"), (installed / "code").read_bytes()) == (b"more code", b"code")


def test_what_belongs_to_another_user_is_not_private():
    def owned_by(user):
        return os.stat_result((0o100600, 0, 0, 1, user, 0, 0, 0, 0, 0))

    assert cache_folders._is_private(owned_by(os.geteuid()))
    assert not cache_folders._is_private(owned_by(os.geteuid() + 1))


def test_a_damaged_or_renamed_entry_counts_as_missing(folders):
    entry = write("a", b"code")
    shutil.copytree(entry, entry.with_stem("b"))
    (entry / "code").write_bytes(b"cod")
    assert (read("a"), read("b")) == (None, None)


@pytest.mark.parametrize("fault", ["not a folder", "a full disk"])
def test_with_nowhere_to_write_it_warns_once_and_kernels_run(folders, fault, caplog, monkeypatch):
    if fault == "a full disk":
        monkeypatch.setattr(cache_folders, "NEEDED_BYTES", 1 << 62)
    else:
        for folder in folders:
            folder.touch()
    assert (kernel(lambda: 1)(), kernel(lambda: 2)()) == (1, 2)
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_entries_go_when_unused_for_long_or_when_there_are_too_many(folders, monkeypatch):
    def kept_after_a_write():
        cache_folders._prune.cache_clear()
        write("new", b"code")
        return {entry.stem for entry in folders[0].glob("*.numba")}

    ages = {write(name, b"code"): days for name, days in DAYS_UNUSED.items()}
    for entry, days in ages.items():
        os.utime(entry, (time.time() - days * 86_400,) * 2)
    read("used")
    assert kept_after_a_write() == {"new", "used", "recent", "older"}
    size = sum(file.stat().st_size for file in (folders[0] / "new.numba").iterdir())
    monkeypatch.setattr(cache_folders, "KEPT_BYTES", 3 * size)
    assert kept_after_a_write() == {"new", "used", "recent"}


def test_writers_of_one_entry_take_turns_and_lose_nothing(folders):
    """Numba numbers a kernel's files by counting those that are there."""

    def add_a_file(_):
        entry = cache_folders.entry("a")
        with cache_folders.writing(entry):
            number = len(list(entry.glob("*.nbc")))
            (entry / f"{number}.nbc").write_bytes(os.urandom(1 << 14))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add_a_file, range(64)))
    assert len(list(cache_folders.entry("a").glob("*.nbc"))) == 64
