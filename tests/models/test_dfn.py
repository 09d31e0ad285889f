from itertools import combinations

import numpy as np
import pytest
import torch

from freshrank.columns import Ragged, take
from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.models import dense, traits
from freshrank.models.base import CLICKS, DISLIKES, HEADS, UNCLICKS, Batch, Schedule
from freshrank.models.dfn import Dfn, pairs
from freshrank.models.options import DFN_PAPER, DeepOptions, DfnOptions
from freshrank.models.registry import build_model

HISTORY, TOPICS = 4, 5
SMALL = {"wide": {"rows": 1 << 16}, "deep": {"embedding_rows": 1 << 14, "counter_rows": 1 << 16}}


def random_batch(count, seed=0):
    """Item n has the topic n % TOPICS, and every row has a user of its own."""
    random, batch = np.random.default_rng(seed), Batch.blank(count, HISTORY)
    filled = np.arange(HISTORY) < random.integers(HISTORY + 1, size=(count, 3, 1))
    batch.views.history[:] = random.integers(1, 100, filled.shape) * filled
    batch.views.ages_s[:] = random.uniform(1, 100, filled.shape).cumsum(2) * filled
    batch.views.facts["user"] = random.integers(1 << 60, size=count)
    return showing(batch, random.integers(1, 100, count))


def showing(batch, items):
    topics = Ragged(np.arange(len(items) + 1), 1000 + items % TOPICS)
    return batch._replace(item=items, attributes=topics)


def inputs(network, batch):
    return network.inputs(batch, np.zeros((len(batch.item), dense.WIDTH), np.float32))


def random_network(**options):
    """Every weight is large, so that no part's fault can hide."""
    torch.manual_seed(0)
    deep = DeepOptions(embedding_rows=1 << 12)
    network = Dfn(deep, DfnOptions(**options), HISTORY, torch.device("cpu"))
    seen = inputs(network, random_batch(500))
    network(seen)
    network.step(seen, 500)
    for values in [*network.parameters(), network.tables()["embeddings.vectors"].values[1:]]:
        torch.nn.init.normal_(values, std=0.2)
    return network


@torch.no_grad()
def outputs(network, batch):
    return network(inputs(network, batch))


def test_the_fm_component_is_the_sum_over_pairs():
    features = torch.randn(3, 5, 4)
    expected = sum(a * b for a, b in combinations(features.unbind(1), 2))
    torch.testing.assert_close(pairs(features), expected)


def test_padding_changes_no_output():
    network, batch = random_network(), random_batch(12, seed=1)
    alone = [outputs(network, take(batch, np.array([row]))) for row in range(12)]  # cut to length
    batch.views.ages_s[batch.views.history == 0] = 1e6
    torch.testing.assert_close(outputs(network, batch), torch.cat(alone))


def test_candidates_of_one_user_share_the_history_and_score_the_same():
    network, batch = random_network(), random_batch(40, seed=1)
    batch = batch._replace(views=take(batch.views, np.arange(4).repeat(10)))
    histories = []
    network.internal[0].register_forward_pre_hook(lambda _, args: histories.append(len(args[1])))
    interleaved = np.arange(40).reshape(4, 10).T.ravel()
    shared, plain = outputs(network, batch), outputs(network, take(batch, interleaved))
    assert histories == [4, 40]
    torch.testing.assert_close(shared[interleaved], plain)


@pytest.mark.parametrize(
    ("switch", "sequence"), [("clicks", CLICKS), ("dislikes", DISLIKES), ("unclicks", UNCLICKS)]
)
def test_a_switch_hides_its_sequence(switch, sequence):
    batch, emptied = random_batch(20), random_batch(20)
    emptied.views.history[:, sequence] = 0
    on, off = random_network(), random_network(**{switch: False})
    assert not torch.allclose(outputs(on, batch), outputs(on, emptied))
    torch.testing.assert_close(outputs(off, batch), outputs(off, emptied))


@pytest.mark.parametrize("external", [True, False])
def test_the_loss_reaches_every_part_that_is_switched_on(external):
    network = random_network(external_attention=external)
    network(inputs(network, random_batch(20))).sum().backward()
    for name, parameter in network.named_parameters():
        reached = parameter.grad is not None and bool(parameter.grad.any())
        assert reached == (external or not name.startswith("external")), name


def test_traits_are_recalled_by_id_and_never_for_another_item():
    memory = traits.Traits(8)
    memory.remember(np.array([3, 4]), traits.padded(Ragged.of([[7, 9], range(1, 99)])))
    few, many, colliding = memory.recall(np.array([3, 4, 11]))
    assert few[:3].tolist() == [7, 9, 0]
    assert many.tolist() == list(range(1, traits.MAX_TRAITS + 1))
    assert not colliding.any()


def test_overlaps_count_shared_traits_among_the_newest_behaviours():
    known = traits.padded(Ragged.of([[], [5, 6], [6, 7], [8]]))
    history = np.array([[[2, 3, 1], [0, 0, 0], [3, 1, 0]]])
    counts = np.expm1(traits.overlaps(known[[1]], np.array([0]), history, known))
    np.testing.assert_allclose(
        counts.reshape(3, -1), [[1, 1, 3, 3, 3], [0] * 5, [0, 2, 2, 2, 2]], 1e-6
    )


def test_a_new_item_is_matched_with_the_history_by_its_attributes():
    model, batch = (
        build_model(load_settings(model="dfn", history=HISTORY, **SMALL), "cpu"),
        random_batch(8000),
    )

    def follows(batch, sequence):
        latest = batch.views.history[:, sequence, 0]
        return (latest > 0) & (latest % TOPICS == batch.item % TOPICS)

    labels = np.column_stack([follows(batch, CLICKS), follows(batch, DISLIKES)]).repeat(2, 0)
    steps = Schedule(np.tile(np.int8([0, 1]), 8000), np.arange(8000).repeat(2), labels.astype("f4"))
    model.learn(batch, np.zeros((8000, model.notes_width), np.float32), steps)

    probe = showing(random_batch(500, seed=1), np.arange(5000, 5500))
    scores = model.predict(probe)
    for head in range(HEADS):
        matching = follows(probe, head)
        assert scores[head][matching].mean() > 3 * scores[head][~matching].mean()
    liked, hated = follows(probe, CLICKS), follows(probe, DISLIKES)
    assert scores.score[liked & ~hated].mean() > 2 * scores.score[liked & hated].mean()


def test_the_papers_sizes_are_valid_settings():
    settings = load_settings(model="dfn", **DFN_PAPER)
    assert (settings.history, settings.dfn.size, settings.deep.layers) == (30, 64, (32, 16))
    small = settings.model_copy(update={"deep": DeepOptions(**SMALL["deep"], layers=(32, 16))})
    assert np.isfinite(build_model(small, "cpu").predict(Batch.blank(3, 30))).all()


def test_heads_must_divide_the_size():
    with pytest.raises(FreshrankError, match="multiple of heads"):
        load_settings(dfn={"size": 10, "heads": 4})
