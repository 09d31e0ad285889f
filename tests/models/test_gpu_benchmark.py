import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from pathlib import Path

import pytest

from benchmarks import gpu
from freshrank.models.engines.tuned import TunedEngine
from freshrank.models.nn.embeddings import Embeddings

ONLY = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # which makes each of them look absent
from benchmarks import gpu
sys.exit(gpu.main(["--device", "cpu", "wide-deep", "dfn", "unirec", "recapture"]))
"""


def plain(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")


def with_requirements(*names):
    found = set(names)
    for name in names:
        try:
            needed = [plain(one) for one in requires(name) or [] if "extra ==" not in one]
        except PackageNotFoundError:  # it is for another platform
            continue
        found |= with_requirements(*needed)
    return found


def failed_run(capsys):
    """The verdict on each path."""
    assert gpu.main(["--device", "cpu", "wide-deep"]) == 1
    return re.findall(r"(\w+) \|$", capsys.readouterr().out, re.M)[1:]


def test_it_passes_with_nothing_installed_but_torch_numpy_and_numba():
    allowed = with_requirements("torch", "numpy", "numba") | {"freshrank"}
    others = [
        module
        for module, owners in packages_distributions().items()
        if not allowed & set(map(plain, owners)) and module != "benchmarks"
    ]
    assert {"polars", "pydantic", "msgspec", "scipy"} <= set(others)
    command = [sys.executable, "-c", ONLY, *others]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| ok |") == 14


@pytest.mark.parametrize(
    ("owner", "fault", "expected"),
    [
        (TunedEngine, lambda *_: None, ["ok", "ok", "ok", "FAILED"]),
        (TunedEngine, None, ["ok", "ok", "ok", "FAILED"]),
        (Embeddings, lambda *_: None, ["ok", "FAILED", "FAILED", "FAILED"]),
    ],
    ids=["idle", "raising", "idle embeddings"],
)
def test_it_fails_a_path_that_does_not_train(monkeypatch, capsys, owner, fault, expected):
    monkeypatch.setattr(owner, "step", fault)
    assert failed_run(capsys) == expected


def test_it_fails_a_path_whose_logits_a_worker_would_not_give(monkeypatch, capsys):
    logits = TunedEngine._logits
    monkeypatch.setattr(TunedEngine, "_logits", lambda *given: 1.03 * logits(*given))
    assert failed_run(capsys) == ["ok", "ok", "ok", "FAILED"]


def test_it_fails_every_path_whose_checkpoint_lacks_its_embeddings(monkeypatch, capsys):
    monkeypatch.setattr(Embeddings, "mark", lambda *_: None)
    assert failed_run(capsys) == ["FAILED"] * 4
