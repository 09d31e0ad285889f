"""Sources of candidates from outside, through `Learner` as a user would add them."""

import itertools
import re
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import freshrank
from freshrank.config import load_settings
from freshrank.core.serving.candidates import fuse
from freshrank.core.serving.custom_sources import PATIENCE
from freshrank.errors import FreshrankError
from tests.driver import small_settings

PICKS = [f"pick-{n}" for n in range(30)]


class Fixed(freshrank.CandidateSource):
    def __init__(self, items):
        self.items = items

    def candidates(self, request):
        return self.items


class Scripted(freshrank.CandidateSource):
    """A test sets its `answer`."""

    requests: ClassVar[list] = []

    def candidates(self, request):
        self.requests.append(request)
        return Scripted.answer()


class Unfinished(freshrank.CandidateSource):
    pass


def learner_with(source, share=0.25, **options):
    """Every candidate is listed, so a list shows what the blend chose. The picks are old."""
    learner = freshrank.Learner(
        small_settings(
            model="ftrl",
            learned_retrieval=False,
            top_k=20,
            candidates=20,
            explore_share=0,
            candidate_sources={"own": {"source": source, "share": share, "options": options}},
        )
    )
    for item in [*PICKS, *range(100)]:
        learner.item(item, {})
    for n in range(50):
        learner.click(f"user-{n}", n, ts=1000 + n)
    learner.drain()
    return learner


def listed(learner, user="ann"):
    return [entry.item for entry in learner.recommend(user).items]


def picks(learner, user="ann"):
    return set(listed(learner, user)) & set(PICKS)


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(Scripted, "answer", list, raising=False)
    with learner_with(Scripted) as learner:
        yield learner
    Scripted.requests.clear()


@pytest.mark.parametrize(("share", "held"), [(0.05, 1), (0.25, 5), (1, 20)])
def test_a_source_gets_its_share_with_items_that_were_never_shown(share, held):
    with learner_with(f"{__name__}:Fixed", share, items=PICKS) as learner:
        assert picks(learner) == set(PICKS[:held])
        assert len(set(listed(learner))) == 20


def test_its_items_pass_every_rule_and_the_next_ones_move_up():
    with learner_with(Fixed, items=["unknown", PICKS[0], *PICKS]) as learner:
        learner.remove_item(PICKS[1])
        learner.dislike("ann", PICKS[2], ts=5000)
        learner.click("ann", PICKS[3], ts=5001)
        learner.advance(6000)
        assert picks(learner) == {PICKS[n] for n in (0, 4, 5, 6, 7)}
        assert "unknown" not in listed(learner)
        assert {entry.item for entry in learner.published("ann").items} >= {PICKS[0], PICKS[7]}


def test_it_is_told_the_users_history_as_plain_ids(scripted):
    scripted.impression("ann", [1, 2, PICKS[3]], ts=10_000)
    scripted.click("ann", 1, ts=10_001)
    scripted.click("ann", PICKS[3], ts=10_002)
    scripted.dislike("ann", 9, ts=10_003)
    scripted.drain()
    scripted.recommend("ann")
    assert Scripted.requests[-1] == freshrank.CandidateRequest(
        "ann", 2 * 5 + 3, clicks=(PICKS[3], "1"), dislikes=("9",), unclicks=("2",)
    )


@pytest.mark.parametrize(
    "answer",
    [lambda: itertools.count(60), lambda: np.arange(60, 99), lambda: np.arange(60, 99).astype(str)],
)
def test_ids_may_be_numbers_or_numpys_and_an_endless_source_is_cut_short(scripted, answer):
    Scripted.answer = answer
    assert set(listed(scripted)) >= set(map(str, range(60, 65)))
    assert not scripted.status().stalls


def failing_halfway():
    yield PICKS[0]
    raise ConnectionError("redis://:hunter2@cache")


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (failing_halfway, "ConnectionError"),
        (lambda: None, "TypeError"),
        (lambda: PICKS[0], "TypeError"),
        (lambda: [(PICKS[0], 0.9)], "TypeError"),
        (lambda: [PICKS[0], 1.5], "TypeError"),
        (lambda: [True], "TypeError"),
        (lambda: ["\ud800"], "UnicodeEncodeError"),
    ],
)
def test_a_fault_costs_only_its_candidates_and_is_reported(scripted, answer, error, caplog):
    usual = listed(scripted)
    Scripted.answer = answer
    assert all(listed(scripted) == usual for _ in range(20))
    [stall] = scripted.status().stalls
    assert re.match(rf"candidate_sources\.own .* fails with {error}", stall)
    assert "hunter2" not in stall
    assert [record.exc_info[0].__name__ for record in caplog.records] == [error] * 5


def test_reports_end_when_a_source_mends_and_name_one_whose_ids_are_all_unknown(scripted):
    def stalls_after(answer):
        Scripted.answer = answer
        scripted.shell.rank([f"user-{n}" for n in range(PATIENCE)])
        return " ".join(scripted.status().stalls)

    assert "fails with" in stalls_after(failing_halfway)
    assert "offers only removed or unknown items" in stalls_after(lambda: ["sku/1"])
    assert stalls_after(lambda: PICKS) == ""


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("no_such_package:Source", {}, "cannot import .*no_such_package.*PYTHONPATH"),
        (f"{__name__}:Missing", {}, "cannot import .*Missing"),
        ("builtins:dict", {}, "must be a subclass of freshrank.CandidateSource"),
        (Fixed, {"itmes": []}, "cannot start .*itmes"),
        (Unfinished, {}, "cannot start .*abstract"),
    ],
)
def test_a_source_that_cannot_be_built_is_refused_at_the_start(source, options, message):
    with pytest.raises(FreshrankError, match=message):
        learner_with(source, **options)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([("a.b", 0.1)], "must name a class"),
        ([("a:B", 0)], "share"),
        ([("a:B", 0.005)], "less than one of the 100 candidates"),
        ([("a:B", 0.6), ("a:C", 0.5)], "add up to 1.1"),
        ([("a:B", 0.1)] * 9, "the limit is 8"),
    ],
)
def test_bad_settings_are_refused_by_name(sources, message):
    tables = {f"s{n}": {"source": path, "share": share} for n, (path, share) in enumerate(sources)}
    with pytest.raises(FreshrankError, match=f"(?=.*candidate_sources).*{message}"):
        load_settings(candidate_sources=tables)


def test_a_saved_learner_keeps_its_sources(tmp_path):
    with learner_with(Fixed, items=PICKS) as learner:
        learner.save(tmp_path / "saved")
    with freshrank.Learner.load(tmp_path / "saved") as loaded:
        assert picks(loaded) == set(PICKS[:5])


def test_sources_share_the_blend_and_what_one_leaves_goes_to_the_others():
    built_in = np.array([[[1, 2, 3, 4], [9, 8, 0, 0]]])
    own, weights = np.array([[[5, 1, 6, 7], [5, 0, 0, 0]]]), np.array([1, 0.02, 0.02, 0.02])
    blended = fuse(np.hstack([built_in, own]), weights, np.array([0, 1, 2, 2]), 5)
    assert blended.tolist() == [[2, 3, 5, 1, 9]]
    alone = fuse(np.hstack([0 * built_in, own[:, :1]]), weights, np.array([0, 1, 1]), 5)
    assert alone.tolist() == [[1, 6, 7, 5, 0]]


def test_writing_a_source_needs_neither_torch_nor_numba():
    script = "import sys; from freshrank import CandidateSource\n"
    script += "print({'torch', 'numba'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_manuals_example_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    section = page.partition("## A candidate source")[2].partition("\n## ")[0]
    source, settings, program = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    (tmp_path / "my_sources.py").write_text(source)

    def run():
        command = [sys.executable, "-c", program]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run().stderr.endswith("AssertionError\n")  # without the source, it is no candidate
    (tmp_path / "freshrank.toml").write_text(settings)
    done = run()
    assert done.returncode == 0, done.stderr
