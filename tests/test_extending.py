"""The ranker in docs/extending.md, as a package outside ours."""

import re
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
SECTION = PAGE.partition("## A candidate source")[0]
RANKER, LEARNING, CHECKING = re.findall(r"```python\n(.*?)```", SECTION, re.S)
(SETTINGS,) = re.findall(r"```toml\n(.*?)```", SECTION, re.S)


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    folder = tmp_path / "site" / "my_package"
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "rankers.py").write_text(RANKER)
    monkeypatch.syspath_prepend(folder.parent)
    yield folder
    for name in ("my_package", "my_package.rankers"):
        sys.modules.pop(name, None)


def test_it_is_short_and_learns_in_a_learner():
    assert len(RANKER.splitlines()) < 30 and "BatchNorm" in RANKER
    exec(LEARNING, {})


def test_it_passes_the_conformance_suite():
    exec(CHECKING, {})
