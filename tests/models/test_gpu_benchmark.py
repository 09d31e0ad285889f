import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from pathlib import Path

import pytest

from benchmarks import gpu, gpu_host
from freshrank.models.engines.graphed import GraphedEngine
from freshrank.models.nn.optimisers import RowAdagrad

ONLY = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # which makes each of them look absent
from benchmarks import gpu
checked = gpu.main(["--device", "cpu", "--check-only"])
sys.exit(checked or gpu.main(["--device", "cpu", "wide-deep", "unirec"]))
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


def failed_run(capsys, case="wide-deep"):
    """The verdict on each path."""
    assert gpu.main(["--device", "cpu", "--check-only", case]) == 1
    return re.findall(r"(\w+) \|$", capsys.readouterr().out, re.M)[1:]


def test_it_passes_with_nothing_installed_but_torch_numpy_numba_and_xxhash():
    allowed = with_requirements("torch", "numpy", "numba", "xxhash") | {"freshrank"}
    others = [
        module
        for module, owners in packages_distributions().items()
        if not allowed & set(map(plain, owners)) and module != "benchmarks"
    ]
    assert {"polars", "pydantic", "msgspec", "scipy"} <= set(others)
    command = [sys.executable, "-c", ONLY, *others]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| ok |") == 30


@pytest.mark.parametrize(
    ("owner", "name", "fault", "expected"),
    [
        (GraphedEngine, "_learn", lambda *_: None, ["ok", "ok", "FAILED"]),
        (GraphedEngine, "_learn", None, ["ok", "ok", "FAILED"]),
        (RowAdagrad, "apply", lambda *_: None, ["ok", "ok", "FAILED"]),
        (RowAdagrad, "mark", lambda *_: None, ["FAILED"] * 3),
    ],
    ids=["idle", "raising", "idle embeddings", "a checkpoint without embeddings"],
)
def test_it_fails_a_path_that_does_not_train(monkeypatch, capsys, owner, name, fault, expected):
    monkeypatch.setattr(owner, name, fault)
    assert failed_run(capsys) == expected


def test_it_fails_a_path_whose_logits_a_worker_would_not_give(monkeypatch, capsys):
    logits = GraphedEngine._logits
    monkeypatch.setattr(GraphedEngine, "_logits", lambda *given: 1.03 * logits(*given))
    assert failed_run(capsys) == ["ok", "ok", "FAILED"]


def test_it_fails_a_path_that_miscounts_in_a_buffer(monkeypatch, capsys):
    learn = GraphedEngine._learn

    def counting(engine, *given):
        learn(engine, *given)
        engine.ranker.rows_seen += 1

    monkeypatch.setattr(GraphedEngine, "_learn", counting)
    assert failed_run(capsys, "batch-norm") == ["ok", "ok", "FAILED"]


def test_it_fails_graphs_that_step_no_further_for_more_rows(monkeypatch, capsys):
    monkeypatch.setattr(GraphedEngine, "_pace", lambda *_: 1.0)
    assert failed_run(capsys, "busy") == ["FAILED"]


def test_the_hosts_ceiling_waits_only_for_a_card_that_takes_time(monkeypatch):
    monkeypatch.setattr(gpu_host, "_ROWS_A_CALL", 256)
    waits = [gpu_host.measure(64, 10, card_us, calls=1)[-1] for card_us in (0, 1e6)]
    assert waits == ["0%", "100%"]
