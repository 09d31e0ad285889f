from itertools import combinations

import numpy as np
import pytest
import torch

from freshrank.config import load_settings
from freshrank.config.models import DFN_PAPER, DeepOptions
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Ragged, length, take
from freshrank.models.features import item_attributes
from freshrank.models.rankers.dfn import pairs
from freshrank.models.rankers.passes import plan_passes
from freshrank.models.registry import build_model
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS, Batch, Schedule
from tests.models.networks import (
    HISTORY,
    TOPICS,
    gathered,
    new_engine,
    random_batch,
    random_engine,
    showing,
    step,
)

SMALL = {"wide": {"rows": 1 << 16}, "deep": {"embedding_rows": 1 << 14, "counter_rows": 1 << 16}}


def random_dfn(**options):
    return random_engine("dfn", dfn=options)


def outputs(engine, batch):
    return engine.ranker(engine.reader.read(gathered(engine, batch)).inputs)


def test_the_fm_component_is_the_sum_over_pairs():
    features = torch.randn(3, 5, 4)
    expected = sum(a * b for a, b in combinations(features.unbind(1), 2))
    torch.testing.assert_close(pairs(features), expected)


def test_padding_changes_no_output():
    engine, batch = random_dfn(), random_batch(12, seed=1)
    alone = [outputs(engine, take(batch, np.array([row]))) for row in range(12)]
    batch.views.ages_s[batch.views.history == 0] = 1e6
    torch.testing.assert_close(outputs(engine, batch), torch.cat(alone))


def test_candidates_of_one_user_share_the_history_and_score_the_same():
    engine, batch = random_dfn(), random_batch(40, seed=1)
    batch = batch._replace(views=take(batch.views, np.arange(4).repeat(10)))
    interleaved = np.arange(40).reshape(4, 10).T.ravel()
    batches = batch, take(batch, interleaved)
    assert [gathered(engine, one).sequences.item.shape[1] for one in batches] == [4, 40]
    shared, plain = (outputs(engine, one) for one in batches)
    torch.testing.assert_close(shared[interleaved], plain)


def test_each_distinct_item_of_the_sequences_has_one_bag():
    engine, batch = random_dfn(), random_batch(40)
    minibatch, history = gathered(engine, batch), batch.views.history.swapaxes(0, 1)
    items = minibatch.bags[1]
    np.testing.assert_array_equal(minibatch.lengths, np.count_nonzero(history, axis=2))
    id_rows = items.values[items.starts[minibatch.sequences.item]]
    np.testing.assert_array_equal(id_rows[history > 0], 1 + history[history > 0])
    assert length(items) == 40 + len(set(history[history > 0]))


@pytest.mark.parametrize(
    ("runs", "least_passes"),
    [([1] * 300, 3), ([7, 1, 30, 2] * 60, 3), ([3, 9], 1), ([5], 1)],
    ids=["apart", "slates", "no dislikes", "no history"],
)
def test_passes_by_length_give_the_logits_and_gradients_of_one_whole_pass(runs, least_passes):
    engine, batch = random_engine("dfn", history=20), random_batch(sum(runs), history=20)
    batch.views.history[np.arange(sum(runs)) % 9 > 0, DISLIKES] = 0
    batch.views.history[::2, :, 2:] = batch.views.history[::5] = 0
    batch = batch._replace(views=take(batch.views, np.arange(len(runs)).repeat(runs)))
    minibatch, results = gathered(engine, batch), []
    assert len(plan_passes(minibatch.lengths)) >= least_passes
    for one in (minibatch, minibatch._replace(lengths=None)):
        inputs, embedded = engine.reader.read(one)
        logits = engine.ranker(inputs)
        results.append([logits, *engine.adam.gradients(logits.sin().sum(), embedded[1].vectors)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_serving_notices_any_change_to_the_weights():
    engine, batch = random_dfn(), random_batch(9)
    for parameter in engine.ranker.parameters():
        parameter.data.mul_(1.5)
        served = engine.predict(gathered(engine, batch))
        np.testing.assert_allclose(served, outputs(engine, batch).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("switch", "sequence"), [("clicks", CLICKS), ("dislikes", DISLIKES), ("unclicks", UNCLICKS)]
)
def test_a_switch_hides_its_sequence(switch, sequence):
    batch, emptied = random_batch(20), random_batch(20)
    emptied.views.history[:, sequence] = 0
    on, off = random_dfn(), random_dfn(**{switch: False})
    assert not torch.allclose(outputs(on, batch), outputs(on, emptied))
    torch.testing.assert_close(outputs(off, batch), outputs(off, emptied))


@pytest.mark.parametrize("external", [True, False])
def test_the_loss_reaches_every_part_that_is_switched_on(external):
    engine = random_dfn(external_attention=external)
    outputs(engine, random_batch(20)).sum().backward()
    for name, parameter in engine.ranker.named_parameters():
        reached = parameter.grad is not None and bool(parameter.grad.any())
        assert reached == (external or not name.startswith("external")), name


def test_a_new_network_reads_the_sequences_means_and_none_of_its_attention():
    engine, batch = new_engine("dfn"), random_batch(20)
    before = outputs(engine, batch)
    for weight in (engine.ranker.behaviour.weight, engine.ranker.positions):
        weight.data.normal_()
    torch.testing.assert_close(outputs(engine, batch), before)
    step(engine, batch)
    assert engine.ranker.gates.all()

    engine.ranker.gates.data.zero_()
    before, only_there = outputs(engine, batch), np.setdiff1d(batch.views.history, batch.item)
    engine.reader.embeddings.vectors.values[1 + only_there] += 1
    assert (outputs(engine, batch) != before).float().mean() > 0.8


def padded(*embedding_rows):
    keys = Ragged.of([[row - 1 for row in own] for own in embedding_rows])
    return item_attributes.attribute_rows(keys, np.arange(len(embedding_rows)), 1000)


def test_attributes_are_recalled_by_id_and_never_for_another_item():
    memory = item_attributes.ItemAttributeCache(8)
    memory.remember(np.array([3, 4]), padded([7, 9], range(2, 99)))
    few, many, colliding = memory.recall(np.array([3, 4, 11]))
    assert few[:3].tolist() == [7, 9, 0]
    assert many.tolist() == list(range(2, item_attributes.MAX_ATTRIBUTES + 2))
    assert not colliding.any()


def test_overlaps_count_shared_attributes_among_the_newest_behaviours():
    known = padded([], [5, 6], [6, 7], [8])
    history, lengths = np.array([[[2, 3, 1]], [[1, 1, 1]], [[3, 1, 1]]]), np.array([[3], [0], [2]])
    counts = np.expm1(item_attributes.overlaps(known[[1]], np.array([0]), history, lengths, known))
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
    model.learn(batch, np.zeros((8000, model.logged_width), np.float32), steps)

    probe = showing(random_batch(500, seed=1), np.arange(5000, 5500))
    scores = model.predict(probe)
    for head in (CLICKS, DISLIKES):
        matching = follows(probe, head)
        assert (
            scores.predicted[matching, head].mean() > 3 * scores.predicted[~matching, head].mean()
        )
    liked, hated = follows(probe, CLICKS), follows(probe, DISLIKES)
    assert scores.score[liked & ~hated].mean() > 2 * scores.score[liked & hated].mean()


def test_the_papers_sizes_are_valid_settings():
    settings = load_settings(model="dfn", **DFN_PAPER)
    assert (settings.history, settings.dfn.size, settings.deep.layers) == (30, 64, (32, 16))
    small = settings.model_copy(update={"deep": DeepOptions(**SMALL["deep"], layers=(32, 16))})
    assert np.isfinite(build_model(small, "cpu").predict(Batch.blank(3, 30)).score).all()


def test_heads_must_divide_the_size():
    with pytest.raises(FreshrankError, match="multiple of heads"):
        load_settings(dfn={"size": 10, "heads": 4})
