"""A trainer that restarts with other settings. All events are simulated."""

import copy
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from freshrank import Ranker
from freshrank.config import Duration
from freshrank.core.fingerprint import Part, fingerprint_of, settings_for
from freshrank.core.training import carry_over, checkpoint
from freshrank.core.training.trainer import Trainer
from freshrank.embedded import earlier_models
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.schema.events import NEVER
from freshrank.schema.examples import Examples
from freshrank.schema.features import Batch
from freshrank.schema.keys import keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.topics.replica import Replica
from freshrank.streams.topics.versions import Version, encode_version
from tests.driver import Feed, small_settings
from tests.simulated_log import START_MS, simulated_log, totals

LOG = simulated_log(900)
ITEMS = keys_of([f"i{number}" for number in range(60)])
SMALL = small_settings()
RANKER, STATS, UNIREC = Part


@pytest.fixture(scope="module")
def thirds(tmp_path_factory):
    feed = Feed(tmp_path_factory.mktemp("feed"), window="20s")
    for user, item, ts, click, dislike, _ in LOG.iter_rows():
        at = (ts - START_MS) / 1000
        feed.show(user, item, at=at)
        for send in np.compress([click, dislike], [feed.click, feed.dislike]):
            send(user, item, at=at + 0.001)
    feed.drain()
    feed.close()
    examples = Examples.merged(feed.examples)
    size = -(-len(examples.steps) // 3)
    return [examples.between(start, start + size) for start in (0, size, 2 * size)]


class Life:
    """A trainer, and the saved folder that it goes through at each restart."""

    def __init__(self, **settings):
        self.trainer, self.folder = self._new(settings), Path(mkdtemp(dir="."))

    def learn(self, *parts):
        for examples in parts:
            views = examples.views.with_history(self.trainer.bundle.settings.history)
            self.trainer.learn(examples._replace(views=views))
        self.trainer.flush()
        return self

    def restart(self, **settings):
        file, self.folder = self.folder / "checkpoint", Path(mkdtemp(dir="."))
        checksum, self.trainer = checkpoint.save(self.trainer, str(file)), self._new(settings)
        return " ".join(earlier_models.resume(self.trainer, file, checksum, self.folder))

    def stored(self):
        trainer = self.trainer
        return carry_over.Stored(
            trainer.bundle.fingerprint, copy.deepcopy(trainer.tally), trainer.snapshot(), 0
        )

    def rows(self, part):
        own = self.trainer.bundle.tables().items()
        rows = tables.snapshot({name: table for name, table in own if part.owns(name)})
        return {name: raw.tobytes() for name, raw in rows.items()}

    def predicted(self):
        batch = Batch.blank(len(ITEMS), self.trainer.bundle.settings.history)
        return self.trainer.bundle.model.predict(batch._replace(item=ITEMS)).predicted

    def assert_counts_are_exact(self):
        self.trainer.wait(NEVER)
        tally = self.trainer.tally
        assert (tally.learned.impressions, tally.learned.clicks, tally.learned.dislikes) == totals(
            LOG
        )
        assert (tally.skipped, len(self.trainer.open)) == ({}, 0)

    @staticmethod
    def _new(settings):
        return Trainer(small_settings(window=Duration(20_000), **settings), Catalogue(1000))


@pytest.mark.parametrize(
    ("before", "after", "anew", "cause"),
    [
        ({}, {"model": "ftrl"}, {RANKER}, "model was dfn and is now ftrl"),
        ({"model": "ftrl"}, {"model": "wide-deep"}, {RANKER}, "model was ftrl"),
        ({}, {"deep": replace(SMALL.deep, layers=(8,))}, {RANKER}, "deep.layers was [64,32]"),
        ({}, {"history": 7}, {RANKER, UNIREC}, "history was 20 and is now 7"),
        ({"model": "ftrl"}, {"model": "ftrl", "history": 30}, {UNIREC}, "history was 20"),
        ({}, {"max_items": 2048}, {STATS, UNIREC}, "max_items was 1024"),
        ({}, {"unirec": {"calendar_view": False}}, {UNIREC}, "unirec.calendar_view was true"),
    ],
)
def test_only_the_part_concerned_begins_anew_and_setting_it_back_returns_it(
    thirds, before, after, anew, cause
):
    life = Life(**before).learn(thirds[0])
    trained, waiting = {part: life.rows(part) for part in Part}, len(life.trainer.open)
    told, new = life.restart(**after), Life(**after)
    assert cause in told
    assert {part for part in Part if f"Beginning anew: the {part}" in told} == anew
    assert len(life.trainer.open) == waiting > 20
    for part in Part:
        assert life.rows(part) == (new.rows(part) if part in anew else trained[part])

    life.learn(thirds[1])
    since = {part: life.rows(part) for part in Part}
    assert life.restart(**after) == ""
    told = life.restart(**before)
    assert {part for part in Part if f"Brought back: the {part}" in told} == anew
    assert "anew" not in told
    for part in Part:
        assert life.rows(part) == (trained if part in anew else since)[part]
    life.learn(thirds[2]).assert_counts_are_exact()


def edition(hidden):
    """A custom ranker whose name stays as its author edits it."""

    class Mine(Ranker):
        def __init__(self, spec):
            super().__init__(spec)
            self.hidden = torch.nn.Linear(spec.dense_width, hidden)
            self.output = torch.nn.Linear(hidden, spec.heads)

        def forward(self, inputs):
            return self.output(self.hidden(inputs.dense).relu())

    return {"model": Mine, "learned_retrieval": False}


def test_a_custom_ranker_outlives_a_new_kind_but_not_new_shapes(thirds):
    life = Life(**edition(4)).learn(thirds[0])
    trained = life.predicted()
    assert "the ranker" not in life.restart(**edition(4), feedback={"like": {}})
    np.testing.assert_allclose(life.predicted()[:, :2], trained, atol=1e-6)
    assert "the ranker, because the parameters or buffers of" in life.restart(**edition(5))
    assert np.ptp(life.predicted()[:, 0]) < np.ptp(trained[:, 0]) / 2
    assert "Brought back: the ranker" in life.restart(**edition(4))
    np.testing.assert_allclose(life.predicted(), trained, atol=1e-6)

    published = encode_version(Version(1, None, life.trainer.bundle.fingerprint, {}))
    for hidden in 4, 5:
        replica = Replica(small_settings(**edition(hidden)))
        replica.read(SimpleNamespace(topic="models", value=chunk) for chunk in published)
        assert replica.has_ranker == (hidden == 4)


def test_a_run_of_slips_does_not_push_out_the_trained_model(thirds):
    life = Life(model="ftrl", learned_retrieval=False).learn(*thirds)
    trained = life.predicted()
    for rows in 1000, 2000, 3000, 4000:
        life.restart(model="ftrl", learned_retrieval=False, wide={"rows": rows})
    assert len(list((life.folder / "earlier").glob("*.safetensors"))) == 1
    life.restart(model="ftrl", learned_retrieval=False)
    np.testing.assert_array_equal(life.predicted(), trained)


def test_a_model_whose_checkpoint_is_damaged_begins_anew_and_says_so(thirds):
    life = Life(model="ftrl").learn(thirds[0])
    life.restart(model="wide-deep")
    (kept,) = (life.folder / "earlier").glob("*.safetensors")
    kept.write_bytes(b"damaged")
    assert "Beginning anew: the ranker" in life.restart(model="ftrl")


def test_unirec_is_set_aside_while_it_is_switched_off(thirds):
    life = Life(model="ftrl").learn(thirds[0])
    trained = life.rows(UNIREC)
    assert "Set aside: the UniRec" in life.restart(model="ftrl", learned_retrieval=False)
    assert "Brought back: the UniRec" in life.restart(model="ftrl")
    assert life.rows(UNIREC) == trained


@pytest.mark.parametrize("model", ["ftrl", "dfn"])
def test_rates_and_half_lives_change_with_nothing_lost(thirds, model):
    life, items = Life(model=model).learn(thirds[0]), lambda: life.trainer.bundle.items
    predicted, frequencies = life.predicted(), items().frequencies(items().slots(ITEMS))
    trending = np.argsort(items().trend_levels(items().slots(ITEMS)), kind="stable")
    told = life.restart(
        model=model,
        wide=replace(SMALL.wide, alpha=0.3, beta=2.0, l1=0.01, l2=1.0, max_n=900.0),
        deep=replace(SMALL.deep, learning_rate=0.01, embedding_rate=0.1),
        unirec={"learning_rate": 0.002},
        frequency_half_life=500,
        trending_half_life=50,
    )
    assert told == ""
    assert np.ptp(predicted[:, 0]) > 0.1
    np.testing.assert_allclose(life.predicted(), predicted, atol=1e-5)
    np.testing.assert_allclose(items().frequencies(items().slots(ITEMS)), frequencies)
    assert list(np.argsort(items().trend_levels(items().slots(ITEMS)), kind="stable")) == [
        *trending
    ]
    life.learn(*thirds[1:]).assert_counts_are_exact()


def test_a_changed_model_warms_up_for_half_of_what_was_learned_and_no_more_than_a_cap(thirds):
    life = Life(model="ftrl").learn(*thirds[:2])
    served, learned = life.trainer.bundle.fingerprint, life.trainer.tally.learned.impressions

    def left():
        return carry_over.warm_up_left(life.trainer.tally, life.trainer.bundle.fingerprint, served)

    life.restart(model="ftrl", unirec={"size": 8})
    assert left() == 0
    life.restart(model="ftrl", max_items=2048)
    assert left() == learned // 2
    life.trainer.tally.learned.impressions = 10**9
    assert left() == 0
    life.restart(model="wide-deep")
    assert left() == carry_over.WARM_UP


def test_a_rollback_crosses_a_change_only_if_the_ranker_is_the_same(thirds):
    life = Life(model="ftrl").learn(thirds[0])
    target, predicted = life.stored(), life.predicted()
    life.restart(model="ftrl", max_items=2048, wide=replace(SMALL.wide, alpha=0.3))
    unirec = life.learn(thirds[1]).rows(UNIREC)
    assert abs(life.predicted() - predicted).max() > 0.05
    carry_over.roll_back(life.trainer, target)
    np.testing.assert_allclose(life.predicted(), predicted, atol=1e-5)
    assert life.rows(UNIREC) == unirec

    life.restart(model="wide-deep")
    with pytest.raises(FreshrankError, match="model was ftrl and is now wide-deep"):
        carry_over.roll_back(life.trainer, target)


def test_a_fingerprint_gives_fitting_settings_but_never_a_class_to_import():
    kinds = {"like": {}, "watch_ms": {"value": True}}
    theirs = small_settings(preset="paper", feedback=kinds, trending_half_life=9)
    local = small_settings(
        model="ftrl",
        feedback={"like": {}, "share": {}, "watch_ms": {}},
        objective={"click": 1, "like": 2, "share": 3, "watch_ms": 4},
    )
    fitted = settings_for(fingerprint_of(theirs), local)
    assert fingerprint_of(fitted) == fingerprint_of(theirs)
    assert fitted.objective == {"click": 1, "like": 2}
    assert settings_for(fingerprint_of(theirs) | {"model": "theirs:Mine"}, local).model == "ftrl"
