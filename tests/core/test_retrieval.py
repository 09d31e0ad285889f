"""UniRec as the trainer teaches it and a replica serves it."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from freshrank.config import Settings
from freshrank.config.models import DeepOptions, WideOptions
from freshrank.config.unirec import PAPER_HISTORY, PAPER_OPTIONS, UniRecOptions
from freshrank.core.bundle import ModelBundle
from freshrank.core.joining.partition import Partition
from freshrank.core.serving.candidates import Candidates
from freshrank.core.serving.request_handler import RequestHandler
from freshrank.core.serving.scorer import Scorer
from freshrank.core.serving.similarity import item_vectors
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_log
from freshrank.kernels import tables
from freshrank.kernels.columns import Ragged
from freshrank.messages import ItemUpdate
from freshrank.models.unirec.inputs import Histories
from freshrank.replay.run import replay
from freshrank.schema.events import CLICK, Events
from freshrank.schema.features import CLICKS
from freshrank.schema.keys import key_of, keys_of
from freshrank.schema.queries import FindSimilar
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.stats import Items
from freshrank.state.store import Store

OPTIONS = UniRecOptions(size=16, minibatch=64, negatives=32, curriculum_clicks=1000)
WALKING = replace(OPTIONS, exact_up_to=0, scanned=10)
RING, USERS, WALK = 100, 400, 10


def small(**chosen):
    defaults = {"model": "ftrl", "wide": WideOptions(rows=4096), "max_items": 1024}
    return Settings(**defaults | {"unirec": OPTIONS} | chosen)


@pytest.fixture(scope="module")
def walks(tmp_path_factory):
    """Each user clicks along a ring of items, at their own pace. Also gives what comes next."""
    random = np.random.default_rng(0)
    items = (random.integers(RING, size=(USERS, 1)) + np.arange(WALK + 1)) % RING
    gaps = random.exponential(10 ** random.uniform(3, 6, (USERS, 1)), (USERS, WALK))
    ts = (1.7e12 + random.uniform(0, 1e8, (USERS, 1)) + gaps.cumsum(1)).astype(np.int64).ravel()
    order = np.argsort(ts)
    users = [f"user-{n}" for n in range(USERS)]
    names = items[:, :WALK].ravel()[order].astype(str).tolist()
    events = Events.of(CLICK, [users[n] for n in order // WALK], names, ts[order])
    events.rows["at"] = events.rows["ts"]
    store = Store(tmp_path_factory.mktemp("users"))
    partition = Partition(store, small())
    examples, serving = partition.apply(events, int(ts.max())), partition.serving_features(users)
    clicked = Ragged(serving.seen.starts, serving.seen.values["item"].copy())
    yield examples, serving._replace(excluded=clicked), items[:, WALK]
    store.close()


def trained(examples, **chosen):
    trainer = Trainer(small(**chosen), Catalogue(1024))
    trainer.learn(examples)
    return trainer


def retrieved(bundle, serving, count=5):
    return Candidates(bundle, Catalogue(1024)).sources(serving, count)["unirec"][:, :count].tolist()


def state(bundle):
    return {name: rows.tobytes() for name, rows in tables.snapshot(bundle.tables()).items()}


def test_it_learns_what_comes_next_from_clicks_alone(walks):
    examples, serving, following = walks
    found = retrieved(trained(examples).bundle, serving)
    hits = [key_of(str(item)) in keys for item, keys in zip(following, found, strict=True)]
    assert np.mean(hits) > 0.9  # chance is 0.06


def test_a_backlog_trains_the_same_model_as_a_trickle(walks):
    examples = walks[0].between(0, 600)
    trickled = Trainer(small(), Catalogue(1024))
    for start in range(0, 600, 23):
        trickled.learn(examples.between(start, start + 23))
    assert state(trickled.bundle) == state(trained(examples).bundle)


def test_a_flush_trains_on_a_minibatch_that_is_not_full(walks):
    trainer = trained(walks[0].between(0, 10))
    vectors = trainer.bundle.tables()["unirec.vectors"]
    assert not vectors.dirty.any()
    trainer.flush()
    assert vectors.dirty.any()


def test_a_restored_trainer_carries_on_exactly(walks):
    examples = walks[0]
    first = trained(examples.between(0, 300))
    second = trained(examples.between(0, 700))  # rolled back, with clicks waiting
    second.restore(first.snapshot(), first.tally)
    for trainer in (first, second):
        trainer.learn(examples.between(300, 600))
    assert state(first.bundle) == state(second.bundle)


def test_a_replica_follows_by_deltas_of_the_served_tables_through_evictions(walks):
    examples, serving, _ = walks
    trainer = Trainer(small(max_items=64), Catalogue(1024))
    replica, served = (
        ModelBundle(small(max_items=64, seed=1), "cpu"),
        trainer.bundle.served_tables(),
    )
    candidates = Candidates(replica, Catalogue(1024))
    for start in range(0, 900, 300):
        trainer.learn(examples.between(start, start + 300))
        delta = tables.snapshot(served, tables.CHANGED)
        tables.mark_shipped(served, delta)
        tables.load(replica.served_tables(), delta, whole=False)
        replica.version += 1
        found = candidates.sources(serving, 5)["unirec"][:, :5].tolist()
        assert found == retrieved(trainer.bundle, serving)
    assert "unirec.sums" not in served


@pytest.mark.parametrize("rolled_back", [False, True])
def test_an_evicted_item_leaves_nothing_to_its_successor(walks, rolled_back):
    trainer = trained(walks[0].between(0, 640), max_items=64)
    bundle, newcomer = trainer.bundle, walks[0].between(0, 1)
    assert bundle.unirec.vectors[np.arange(64)].any(1).all()
    then, steps = trainer.snapshot(), newcomer.steps.copy()
    steps["item"] = key_of("new")
    trainer.learn(newcomer._replace(steps=steps, item_names={key_of("new"): "new"}))
    if rolled_back:
        trainer.roll_back(then, trainer.tally.learned)
    slot = bundle.items.slots(steps["item"])
    assert bundle.unirec.vectors[np.arange(64)].any(1).sum() == 63
    assert not bundle.unirec.vectors[slot].any()
    assert not bundle.tables()["unirec.sums"].read(slot).any()


def test_retrieving_changes_no_state_and_nothing_draws_from_torch(walks):
    generator = torch.get_rng_state()
    bundle = trained(walks[0].between(0, 200), unirec=replace(OPTIONS, dropout=0.2)).bundle
    before = state(bundle)
    assert retrieved(bundle, walks[1]) == retrieved(bundle, walks[1])
    assert state(bundle) == before
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("search", [OPTIONS, replace(WALKING, walk_steps=200)])
def test_a_scan_and_a_walk_that_reaches_every_item_are_exact(walks, search):
    bundle, serving, catalogue = (
        trained(walks[0].between(0, 2000)).bundle,
        walks[1],
        Catalogue(9),
    )
    catalogue.update(ItemUpdate("3", removed=True))
    found = Candidates(bundle, catalogue, search).sources(serving, RING // 2)["unirec"]
    model, keys = bundle.unirec, keys_of(map(str, range(RING)))
    slots, queries = bundle.items.slots(keys), model.queries(Histories.of(serving.views))
    chances = model.prior().chances(bundle.items.trend_levels(slots))
    tastes = queries @ model.vectors.on_host()[slots].T
    for row in range(0, USERS, 7):
        strengths, clicked = np.zeros(RING), serving.views.history[row, CLICKS]
        for age, slot in enumerate(bundle.items.slots(clicked[clicked != 0])):
            near = bundle.items.neighbours.read(slot)
            shares = near["weight"] / (1 + near["weight"].sum())
            strengths += (keys[:, None] == near["key"]) @ shares / np.sqrt(1 + age)
        linked = search.coclick_weight * strengths * np.exp(tastes[row] / 2)
        naive = dict(zip(keys, np.log(chances * np.exp(tastes[row]) + linked), strict=True))
        for key in (key_of("3"), *serving.excluded.row(row)):
            naive.pop(key, None)
        best = sorted(naive.values(), reverse=True)
        assert [naive[key] for key in found[row] if key] == pytest.approx(best, abs=1e-4)


def test_a_short_walk_finds_what_comes_next_outside_the_trending_items(walks):
    examples, serving, following = walks
    bundle, wanted = trained(examples).bundle, keys_of(map(str, following))[:, None]

    def hit_rate(steps):
        search = replace(WALKING, walk_steps=steps, coclick_weight=0)
        candidates = Candidates(bundle, Catalogue(1), search)
        return (candidates.sources(serving, 5)["unirec"][:, :5] == wanted).any(1).mean()

    assert hit_rate(0) < 0.3 < 0.9 < hit_rate(WALK + 2)


def test_the_prior_mixes_decayed_popularity_with_every_item():
    bundle, keys = ModelBundle(small(trending_half_life=1), "cpu"), keys_of("abc")
    names = dict(zip(keys.tolist(), "abc", strict=True))
    bundle.items.observe(keys, np.array([True, True, False]), names)
    slots, share = bundle.items.slots(keys), OPTIONS.popular_share
    expected = share * np.array([1 / 3, 2 / 3, 0]) + (1 - share) / 3
    chances = bundle.unirec.prior().chances(bundle.items.trend_levels(slots))
    assert chances == pytest.approx(expected)
    sampler, prior = bundle.unirec._sampler, bundle.unirec.prior()
    drawn = [sampler._negatives(prior, np.random.default_rng(seed)) for seed in range(20)]
    assert [np.mean(drawn == slot) for slot in slots] == pytest.approx(expected, abs=0.02)


def test_a_link_keeps_the_weighted_mean_of_its_gaps():
    items, keys = Items(small()), keys_of("ab")
    items.observe(keys, np.ones(2, bool), dict(zip(keys.tolist(), "ab", strict=True)))
    items.pair(keys[[1, 1]], np.array([[keys[0], 0], [0, keys[0]]]), np.array([[30, 0], [0, 90]]))
    links = items.links(items.slots(keys))
    assert links.slots[:, 0].tolist() == items.slots(keys)[::-1].tolist()
    assert links.gap_s[:, 0] == pytest.approx([50, 50], rel=0.01)


def test_the_class_chooses_the_view(walks):
    model, users = trained(walks[0].between(0, 640)).bundle.unirec, Histories.of(walks[1].views)
    later = users._replace(times_s=users.times_s + 40 * 86_400)  # the same gaps on other dates
    unmoved = np.isclose(model.queries(users), model.queries(later), atol=1e-6).all(1)
    assert 0 < users.uniform.mean() < 1
    assert unmoved.tolist() == users.uniform.tolist()


@pytest.mark.parametrize("switch", [k for k, v in vars(OPTIONS).items() if isinstance(v, bool)])
def test_each_switch_changes_what_is_learned(walks, switch):
    examples, slots = walks[0].between(0, 320), np.arange(1024)
    flipped = replace(OPTIONS, **{switch: not getattr(OPTIONS, switch)})
    usual, other = (
        trained(examples, unirec=options).bundle.unirec.vectors[slots]
        for options in (OPTIONS, flipped)
    )
    assert other.isfinite().all()
    assert not torch.equal(usual, other)


def test_the_papers_sizes_train_and_serve(walks):
    trainer = trained(walks[0].between(0, 100), unirec=PAPER_OPTIONS, history=PAPER_HISTORY)
    trainer.flush()
    serving = walks[1]._replace(excluded=Ragged.blank(USERS))
    assert np.all(retrieved(trainer.bundle, serving))


@pytest.fixture
def log(tmp_path):
    rows = [f"u{n % 7},i{n % 31},{1_700_000_000_000 + 9000 * n},{n % 3 % 2}" for n in range(600)]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,ts,click", *rows]))
    return tmp_path / "log.csv"


def test_the_rankers_predictions_do_not_depend_on_it(log, tmp_path):
    deep = DeepOptions(embedding_rows=1024, counter_rows=4096)
    without, kept = (
        replay(small(model="wide-deep", deep=deep, state=folder), read_log(log), {}, {}).scores
        for folder in (None, tmp_path / "state")
    )
    assert np.array_equal(without.predicted, kept.predicted)


def test_a_plain_ftrl_replay_never_imports_torch(log):
    script = (
        "import sys, pathlib, freshrank.replay.run as r, freshrank.inputs.files as logs\n"
        "r.replay(r.Settings(model='ftrl'), logs.read_log(pathlib.Path(sys.argv[1])), {}, {})\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, log], check=True)


@pytest.mark.parametrize("learned", [True, False])
def test_the_items_most_like_one_are_beside_it_on_the_ring(walks, learned):
    catalogue = Catalogue(9)
    bundle = trained(walks[0], learned_retrieval=learned).bundle
    handler = RequestHandler(bundle, catalogue, Scorer(bundle.settings, bundle, catalogue))

    def similar(item, k=10):
        found = handler.similar(FindSimilar(item, k), 0).items
        return [(one.item, one.similarity) for one in found]

    for item in range(0, RING, 9):
        names, scores = zip(*similar(str(item), 3), strict=True)
        assert all(0 < min((int(n) - item) % RING, (item - int(n)) % RING) <= 4 for n in names)
        assert 1 >= scores[0] >= scores[1] >= scores[2] > 0
    before = similar("50", 4)
    catalogue.update(ItemUpdate(before[0][0], removed=True))
    assert dict(similar("50", 3)) == pytest.approx(dict(before[1:]))
    assert similar("unknown") == []


def test_item_vectors_are_copies_of_those_of_the_clicked_items_that_are_not_removed(walks):
    bundle, catalogue = trained(walks[0].between(0, 2000)).bundle, Catalogue(9)
    catalogue.update(ItemUpdate("3", removed=True))
    bundle.items.observe(keys_of(["shown"]), np.array([False]), {key_of("shown"): "shown"})
    bundle.unirec.vectors.begin_on_host(
        bundle.items.slots(keys_of(["shown"])), np.random.default_rng(0)
    )
    names, vectors = item_vectors(bundle, catalogue)
    assert sorted(map(int, names)) == [n for n in range(RING) if n != 3]
    table = bundle.unirec.vectors.on_host()
    assert np.array_equal(vectors, table[bundle.items.slots(keys_of(names))])
    assert not np.shares_memory(vectors, table)
    with pytest.raises(FreshrankError, match="learned_retrieval"):
        item_vectors(ModelBundle(small(learned_retrieval=False), "cpu"), catalogue)
