"""The ranker in docs/extending.md, as a package outside ours."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from freshrank.config import load_settings
from freshrank.core.fingerprint import settings_for
from freshrank.core.training import checkpoint
from freshrank.embedded.shell import Embedded
from freshrank.schema.queries import Rank
from freshrank.streams.topics.control import read_control
from tests.simulated_log import simulated_log, totals
from tests.web.calls import call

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


ASKED = Rank("newcomer", [f"i{n}" for n in range(40)], {})


def served(deployment):
    """The worker's `p_click` for each item, once it has the latest version."""
    url, version = deployment.url("worker"), deployment.status().model_version

    def ranked():
        answer = call(url, "/rank", {"user": ASKED.user, "items": ASKED.items})
        return answer.status == 200 and answer.json["model_version"] >= version and answer.json

    found = {entry["item"]: entry["p_click"] for entry in deployment.wait_for(ranked)["items"]}
    return np.array([found[item] for item in ASKED.items])


def trainers_own(deployment, impressions, times_ms, folder):
    """From its checkpoint: the same at each of those times; then, without the buffers, at the last;
    and how many steps BatchNorm has counted."""

    def latest():
        names = read_control(deployment.settings).trainer.checkpoints
        return names and names[-1].impressions == impressions and names[-1]

    def ranked():
        found = {entry.item: entry.p_click for entry in shell.answer(ASKED).items}
        return [found[item] for item in ASKED.items]

    name = deployment.wait_for(latest)
    with Embedded(settings_for(name.fingerprint, load_settings()), folder) as shell:
        checkpoint.restore(shell.trainer, name.url, name.checksum)
        model, rows = shell.trainer.bundle.model, []
        for time_ms in times_ms:
            shell.advance(time_ms)
            rows.append(ranked())
        steps = int(model._engine.ranker.layers[1].num_batches_tracked)
        model.tables()["network.buffers"].clear(np.arange(1))
        return np.array(rows), np.array(ranked()), steps


def test_a_worker_serves_what_the_trainer_learned_and_both_survive_a_restart(
    deployment, package, tmp_path, monkeypatch
):
    Path("freshrank.toml").write_text(SETTINGS)
    del deployment.common["model"]
    assert "No module named 'my_package'" in deployment.failure("lost", role="trainer")
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)

    whole, began, counted = simulated_log(4400), time.monotonic(), []
    for sent in (whole[:4000], whole):
        deployment.send(sent[len(counted) * 4000 :])
        for role in ("trainer", "worker"):
            deployment.start(role, role=role)
        status = deployment.wait_until_learned(*totals(sent))
        assert (status.model, status.dropped_updates) == ("my_package.rankers:Mine", 0)
        end_ms, folder = sent["ts"].max(), tmp_path / f"shell-{len(counted)}"

        def agreeing(sent=sent, end_ms=end_ms, folder=folder):
            """The last version may be yet to come. Some weights fade as serving time runs."""
            found, waited_ms = served(deployment), int(1000 * (time.monotonic() - began))
            times_ms = end_ms - 10_000, end_ms + 1000 + waited_ms
            own, unbuffered, steps = trainers_own(deployment, sent.height, times_ms, folder)
            assert np.abs(unbuffered - own[-1]).max() > 0.003
            return (np.abs(found - found.clip(own.min(0), own.max(0))) < 1e-4).all() and steps

        counted.append(deployment.wait_for(agreeing))
        deployment.kill("trainer")
        deployment.kill("worker")
        shutil.rmtree(deployment.folder / "worker")
    assert 30 < counted[0] < counted[1]
