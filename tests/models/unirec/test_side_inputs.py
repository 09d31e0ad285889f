"""What UniRec learns from attributes, unclicks and dislikes, on simulated clicks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from freshrank.config import Settings
from freshrank.config.models import WideOptions
from freshrank.config.unirec import UniRecOptions
from freshrank.core.training.item_learning import learn_items
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables
from freshrank.kernels.columns import Ragged
from freshrank.models.unirec.attributes import MOST_TRAITS, trait_count, traits_of
from freshrank.models.unirec.inputs import Histories
from freshrank.models.unirec.leanings import Leanings
from freshrank.models.unirec.vectors import ItemVectors
from freshrank.schema.events import tokens_of
from freshrank.schema.examples import STEP, Examples, Step
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS, UserFeatures
from freshrank.schema.keys import keys_of
from freshrank.state.items.catalogue import Catalogue

CPU = torch.device("cpu")
OPTIONS = UniRecOptions(size=16, minibatch=64, negatives=32)
TOPICS, OLD, HISTORY = 4, 200, 4
NAMES = [str(item) for item in range(OLD + 40)]  # the last are never clicked
KEYS = keys_of(NAMES)


def views_of(topics, random):
    """Each user clicks their topic, passes over more of it, and dislikes the next one."""
    views = UserFeatures.blank(len(topics), HISTORY)
    items = TOPICS * random.integers(OLD // TOPICS, size=views.history.shape)
    items[:, DISLIKES] += (topics[:, None] + 1) % TOPICS
    items[:, [CLICKS, UNCLICKS]] += topics[:, None, None]
    views.history[:] = KEYS[items]
    return views


def examples_of(kind, items, views):
    steps = np.zeros(len(items), STEP)
    steps["kind"], steps["item"], steps["view_row"] = kind, KEYS[items], np.arange(len(items))
    return Examples(steps, views, dict(zip(KEYS.tolist(), NAMES, strict=True)))


def trained(**options):
    """A third of the clicks are their users' first. The new items are shown after the last step."""
    catalogue, random = Catalogue(1024), np.random.default_rng(0)
    catalogue.update_all({name: {"topic": f"t{int(name) % TOPICS}"} for name in NAMES})
    settings = Settings(
        model="ftrl",
        wide=WideOptions(rows=4096),
        max_items=4096,
        history=HISTORY,
        unirec=replace(OPTIONS, **options),
    )
    bundle, clicked = Trainer(settings, catalogue).bundle, random.integers(OLD, size=2560)
    views, new = views_of(clicked % TOPICS, random), np.arange(OLD, len(NAMES))
    views.history[::3, CLICKS] = 0
    learn_items(bundle, examples_of(Step.CLICKED, clicked, views))
    learn_items(bundle, examples_of(Step.SHOWN, new, views))
    return bundle


def best_topics(bundle, views, items):
    vectors = bundle.unirec.vectors.on_host()[bundle.items.slots(KEYS[items])]
    return items[(bundle.unirec.queries(Histories.of(views)) @ vectors.T).argmax(1)] % TOPICS


@pytest.fixture(scope="module")
def bundle():
    return trained()


@pytest.fixture(scope="module")
def plain():
    return trained(attribute_rate=0, leaning_rate=0)


def test_an_item_that_nobody_clicked_is_found_by_its_attributes(bundle, plain):
    topics, new = np.arange(200) % TOPICS, np.arange(OLD, len(NAMES))
    views = views_of(topics, np.random.default_rng(1))
    assert (best_topics(bundle, views, new) == topics).mean() > 0.95
    assert not plain.unirec.vectors[plain.items.slots(KEYS[new])].any()
    shipped = tables.snapshot(bundle.served_tables(), tables.CHANGED)
    assert set(bundle.items.slots(KEYS[new])) <= set(shipped["unirec.vectors.rows"])
    assert not {"unirec.traits.rows", "unirec.shares.rows"} & set(shipped)


def test_unclicks_and_dislikes_tell_of_a_user_with_no_clicks(bundle, plain):
    topics, old = np.arange(200) % TOPICS, np.arange(OLD)
    views = views_of(topics, np.random.default_rng(1))
    views.history[:, CLICKS] = 0
    assert (best_topics(bundle, views, old) == topics).mean() > 0.9
    assert (best_topics(plain, views, old) == topics).mean() < 0.3
    to_dislikes, to_unclicks = bundle.unirec.engine.leanings.weights.host[:, 0]
    assert to_dislikes < 0 < to_unclicks


def test_a_leaning_by_hand():
    passed = torch.tensor([[[[1.0, 0], [0, 8**0.5]], [[0, 0], [0, 0]]]])  # which sum to [1, 2]
    shifts = Leanings(1, CPU).shifts(passed, torch.tensor([[-3.0], [5]]))
    assert shifts[0].tolist() == pytest.approx([-1, -2])


def test_near_numbers_share_traits_and_an_item_has_a_bounded_number():
    items = [{"price": price} for price in (1994.5, 1995.5, 1960.5, 3.5)]
    items += [{"tags": NAMES[:30]}, {}, {"price": 3.5, "tags": NAMES[:30]}]
    traits = traits_of(Ragged.of([tokens_of("item", one) for one in items]), 1 << 20)
    assert [np.count_nonzero(row) for row in traits] == [2, 2, 2, 2, MOST_TRAITS, 0, MOST_TRAITS]
    assert [int((row[:2] == traits[0, :2]).sum()) for row in traits[1:4]] == [2, 1, 0]
    assert traits[-1].tolist() == traits[-3].tolist()  # categories come first


def test_a_share_is_replaced_as_it_changes_and_survives_an_items_first_step():
    vectors, slot, last = ItemVectors(8, 2, 0.1, CPU), np.array([5]), trait_count(8)
    table = vectors.inheritance.tables()["traits"].host
    table[[1, last]] = [[2, 0], [0, 4]]
    vectors.endow(slot, np.array([[1, 1, 1, last]]))
    assert vectors[slot].tolist() == [[3, 2]]
    vectors.begin_on_host(slot, np.random.default_rng(0))
    for traits in ([last], [0]):  # with none left, it keeps what it has
        vectors.inherit(torch.tensor([5]), torch.tensor([traits]))
        assert vectors[slot][0].tolist() == pytest.approx([0, 4], abs=0.1)
    vectors.reset(slot)
    vectors.endow(slot, np.array([[1]]))
    assert vectors[slot].tolist() == [[2, 0]]
