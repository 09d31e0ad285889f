"""The trainer, on the examples of a real partition."""

from itertools import pairwise
from pathlib import Path
from random import Random
from typing import get_args

import numpy as np
import pytest

from freshrank.config.models import ModelName
from freshrank.core.training import checkpoint
from freshrank.core.training.progress import Learned
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.models import slate_sample
from freshrank.schema.events import NEVER
from freshrank.schema.examples import Examples, Step
from freshrank.state.items.catalogue import Catalogue
from tests.driver import small_settings

every_model = pytest.mark.parametrize("model", get_args(ModelName))


@pytest.fixture
def examples(feed):
    """200 shown items, 50 clicks of which half are late, and 10 dislikes."""
    random, clicks = Random(0), []
    for n in range(100):
        user, items = f"user-{n % 5}", [f"item-{k}" for k in random.sample(range(12), 2)]
        feed.show(user, *items, at=10 * n, id=n, context={"tab": random.choice("ab")})
        if n % 2:
            clicks.append((10 * n + (5 if n % 4 == 1 else 95), user, items[0], n))
        if n % 10 == 0:
            feed.dislike(user, items[1], at=10 * n + 3, impression=n)
    for at, user, item, named in sorted(clicks):
        feed.click(user, item, at=at, impression=named)
    feed.drain()
    assert len(feed.corrections()) == 25
    return Examples.merged(feed.examples)


def new_trainer(model, **settings):
    return Trainer(small_settings(model=model, **settings), Catalogue(1000))


def learn(trainer, examples, cuts):
    parts = [trainer.learn(examples.between(*span)) for span in pairwise(cuts)]
    return np.concatenate([np.column_stack(part.scores) for part in parts])


@every_model
def test_predictions_and_counts_do_not_depend_on_how_the_examples_are_cut(examples, model):
    whole, pieces, size = new_trainer(model), new_trainer(model), len(examples.steps)
    expected = learn(whole, examples, [0, size])
    np.testing.assert_allclose(learn(pieces, examples, range(0, size + 7, 7)), expected, atol=1e-4)
    assert whole.wait(NEVER) and pieces.wait(NEVER)  # the last windows wait for late clicks
    assert whole.tally.learned == pieces.tally.learned == Learned(200, 50, 10)
    assert len(whole.open) == len(pieces.open) == 0


@every_model
@pytest.mark.parametrize("done", [0, 200])
def test_a_checkpoint_resumes_with_its_open_impressions(examples, model, done, tmp_path):
    original, restored, path = new_trainer(model), new_trainer(model), str(tmp_path / "checkpoint")
    learn(original, examples, [0, done])
    checkpoint.restore(restored, path, checkpoint.save(original, path))

    rest = [done, len(examples.steps)]
    np.testing.assert_array_equal(learn(restored, examples, rest), learn(original, examples, rest))
    assert restored.tally == original.tally


def test_a_checkpoint_is_refused_if_it_is_damaged(tmp_path):
    path = str(tmp_path / "checkpoint")
    checksum = checkpoint.save(new_trainer("ftrl"), path)
    Path(path).write_bytes(Path(path).read_bytes()[:-1])
    with pytest.raises(FreshrankError, match="damaged"):
        checkpoint.restore(new_trainer("ftrl"), path, checksum)


def _spoiled(steps, how):
    shown, closed = (np.flatnonzero(steps["kind"] == k)[20] for k in (Step.SHOWN, Step.CLOSED))
    twice = {"shown twice": shown, "closed twice": closed}.get(how, closed)
    steps = np.insert(steps, twice, steps[twice])
    if how == "never shown":
        steps["serial"][closed], steps["labels"][closed] = 10**9, 0
    elif how == "no such view":
        steps["kind"][closed], steps["view_row"][closed] = Step.SHOWN, 10**6
    elif how == "no such kind":
        steps["kind"][closed] = 77
    return steps


@pytest.mark.parametrize("stride", [1, 10_000])
@pytest.mark.parametrize(
    "how", ["shown twice", "closed twice", "never shown", "no such view", "no such kind"]
)
def test_an_inconsistent_example_stops_nothing_and_the_others_count_once(examples, how, stride):
    trainer, steps = new_trainer("ftrl", learned_retrieval=False), _spoiled(examples.steps, how)
    for start in range(0, len(steps), stride):
        trainer.learn(examples._replace(steps=steps[start : start + stride].copy()))
    trainer.wait(NEVER)
    assert (trainer.tally.learned, len(trainer.open)) == (Learned(200, 50, 10), 0)
    assert set(trainer.tally.skipped) == (set() if how == "shown twice" else {"inconsistent"})


def test_a_busy_feed_is_counted_whole_and_all_arms_are_measured_on_one_sample(feed, monkeypatch):
    monkeypatch.setattr(slate_sample, "YOUNG_ROWS", 0)
    monkeypatch.setattr(slate_sample, "BUSY_FACTOR", 1)
    for n in range(600):
        feed.show(f"user-{n}", "a", "b", at=n // 2, id=n)
    for n in range(0, 600, 2):
        feed.click(f"user-{n}", "a", at=400, impression=n)  # after its window
    feed.drain()
    arms = {"b": {"model": "wide-deep", "deep": {"rows_per_second": 1}, "share": 0}}
    settings, examples = small_settings(model="ftrl", arms=arms), Examples.merged(feed.examples)
    sparing, whole = (Trainer(settings, Catalogue(9), predicts_all=one) for one in (False, True))
    for trainer in sparing, whole:
        trainer.learn(examples)
        trainer.wait(NEVER)
        assert trainer.tally.learned == Learned(1200, 300)
        for ranker in trainer.roster.rankers.values():
            assert not ranker.failure and ranker.tally.predictions == trainer.tally.predictions
        assert trainer.tally.click_rate == pytest.approx(0.25, abs=0.08)
        assert np.isfinite(trainer.recent.shown.predicted).all()
    assert 200 < sparing.tally.predictions < 450 and whole.tally.predictions == 1200
