"""What `import freshrank` offers, and the examples in its docstrings."""

import doctest
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

import pytest

import freshrank

OFFERED = [name for name in freshrank.__all__ if name != "__version__"]


def test_importing_the_package_loads_no_heavy_library():
    script = "import sys, freshrank; print(freshrank.__version__, *sys.modules)"
    found, *loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert found == version("freshrank")
    assert not {"faust", "numba", "numpy", "pandas", "polars", "torch"} & set(loaded)


def test_every_name_is_a_documented_class_and_no_other_exists():
    for name in OFFERED:
        assert getattr(freshrank, name).__name__ == name
        assert getattr(freshrank, name).__doc__
    assert set(freshrank.__all__) <= set(dir(freshrank))
    with pytest.raises(AttributeError, match="Lerner"):
        _ = freshrank.Lerner


def test_the_examples_in_the_docstrings_run():
    classes = [getattr(freshrank, name) for name in OFFERED] + [*freshrank.Learner.__bases__]
    results = {
        name: doctest.testmod(import_module(name), extraglobs={"Learner": freshrank.Learner})
        for name in sorted({one.__module__ for one in classes})
    }
    assert not [name for name, result in results.items() if result.failed]
    assert results["freshrank.learner"].attempted
    assert results["freshrank.embedded.questions"].attempted
