"""Each of UniRec's formulas against a value worked by hand or a naive reference."""

import math
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx

from freshrank.config.unirec import UniRecOptions
from freshrank.models.nn.tensors import to_device
from freshrank.models.unirec import enhancement, times, vectors
from freshrank.models.unirec.encoder import Encoder, MixtureAttention, timeline_of
from freshrank.models.unirec.inputs import NO_SLOT, Histories, Sequences
from freshrank.models.unirec.model import UniRec
from freshrank.models.unirec.noise import Noise, drop
from freshrank.models.unirec.objective import next_click_losses
from freshrank.models.unirec.sampling import already_clicked
from freshrank.state.items.coclicks import Links

OPTIONS = UniRecOptions(size=4, time_size=2)
CPU = torch.device("cpu")


def rng(seed=0):
    return np.random.default_rng(seed)


def scrambled(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.5)
    return module.requires_grad_(False)


def sequences(slots, times_s=None, by_calendar=False):
    slots = np.array(slots)
    times_s = 1e9 - 5000.0 * slots if times_s is None else np.array(times_s, float)
    return Sequences(slots, times_s, slots != NO_SLOT, np.full(len(slots), by_calendar))


def timeline(clicks):
    return to_device(timeline_of(clicks, OPTIONS), CPU)


def test_gaps_are_binned_by_doubling_and_the_first_is_a_zero_vector():
    clicks = sequences([[1, 2, 3, 4, 5, -1]], [[1e12, 108, 101, 100, 100, 0]])
    assert times.gap_bins(clicks.times_s, clicks.present).tolist() == [[31, 4, 2, 1, 0, 0]]
    rows, _, dates = timeline(clicks)
    embedded = scrambled(times.TimeViews(3))(dates)[rows[0]]
    assert embedded.any(1).tolist() == [True] * 4 + [False] * 2


def test_calendar_fields_agree_with_datetime():
    hours = rng().integers(262_968, 700_000, 200)  # from the year 2000
    for hour, fields in zip(hours.tolist(), times.calendar_fields(hours).tolist(), strict=True):
        year, month, day, clock, _, _, weekday, of_year, _ = datetime.fromtimestamp(
            3600 * hour, UTC
        ).timetuple()
        of_year -= 1
        assert fields == [year - 2000, month - 1, day - 1, weekday, of_year, of_year // 7, clock]


def test_calendar_embedding_is_a_learned_sum_of_waves():
    calendar, hours = scrambled(times.Calendar(3)), np.array([490_000, 490_030, -5])
    calendar.rho.abs_()
    found = calendar(to_device(times.dates_of(hours), CPU))
    for fields, embedded in zip(times.calendar_fields(hours), found, strict=True):
        values = []
        for f, x in enumerate(fields.tolist()):
            value = calendar.bias[f].clone()
            for k in (1, 2, 3):
                angle = k * x / 10 ** calendar.rho[f]
                value += calendar.amplitudes[f, k - 1] * angle.sin()
                value += calendar.amplitudes[f, k + 2] * angle.cos()
            values.append(value)
        assert embedded == approx(torch.cat(values) @ calendar.join, abs=2e-3)


@pytest.mark.parametrize("mixes", [True, False])
def test_attention_agrees_with_explicit_queries_keys_and_values(mixes):
    attention = scrambled(MixtureAttention(replace(OPTIONS, mixture_attention=mixes), 5))
    x = torch.randn(5, 6)
    heads = []
    for h in range(2):
        item, time, whole = (
            (x[:, half] @ attention.query[h, half]) @ (x[:, half] @ attention.key[h, half]).T
            for half in (slice(4), slice(4, 6), slice(6))
        )
        p = attention.mixture[h].softmax(0)
        scores = (p[0] * item + p[1] * time if mixes else whole) / math.sqrt(3)
        for i in range(5):
            scores[i, :i] = -math.inf
            scores[i, i:] += attention.recency[h, : 5 - i]
        heads.append(scores.softmax(1) @ (x @ attention.value[h]))
    for queries in (1, 5):
        found = attention(x[None, :queries], x[None], torch.ones(1, 5).bool(), None)[0]
        assert found == approx(torch.cat(heads, 1)[:queries], abs=1e-5)


def test_attention_noise_has_the_spread_of_the_mixture():
    attention = MixtureAttention(replace(OPTIONS, heads=1), 2).requires_grad_(False)
    attention.query.zero_(), attention.recency.zero_(), attention.noise.copy_(torch.tensor([6, 8]))
    x = torch.eye(6)[:2].expand(4000, 2, 6)  # so that the output is the attention weights
    weights = attention(x[:, :1], x, torch.ones(4000, 2).bool(), Noise(CPU))[:, 0]
    differences = (weights[:, 0] / weights[:, 1]).log() * math.sqrt(6)
    assert differences.std() == approx(math.sqrt(2) * math.hypot(3, 4), rel=0.05)


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("by_calendar", [False, True])
def test_padding_changes_no_output(blocks, by_calendar):
    encoder = scrambled(Encoder(replace(OPTIONS, blocks=blocks), 6))
    table, short = torch.randn(10, 4), sequences([[1, 2, 3]], by_calendar=by_calendar)
    padded = sequences([[1, 2, 3, -1, -1, -1], [4, 5, 6, 7, 8, 9]], by_calendar=by_calendar)
    long, brief = (encoder(table[one.slots], timeline(one))[0] for one in (padded, short))
    assert long == approx(brief, abs=1e-5)


# What commit 990a9ff gives for the weights and histories of the test below.
FORMAT_1_QUERIES = [
    (
        {},
        [
            [-0.4532, -0.998, 0.2888, 1.0433],
            [-0.2785, -1.3796, -0.0416, 1.5075],
            [-0.3158, -1.531, 0.536, 0.8093],
        ],
    ),
    (
        {"blocks": 2},
        [
            [-0.5468, -0.0961, -0.2108, -0.1875],
            [-1.4001, 0.0385, -1.3103, -0.4057],
            [-0.6161, -0.195, -0.1502, -0.1651],
        ],
    ),
    (
        {"mixture_attention": False},
        [
            [-0.4532, -0.998, 0.2888, 1.0433],
            [-0.3007, -1.4152, -0.0639, 1.4769],
            [-0.3212, -1.5164, 0.5505, 0.7788],
        ],
    ),
]


@pytest.mark.parametrize(("options", "expected"), FORMAT_1_QUERIES)
def test_stored_weights_keep_their_meaning(options, expected):
    items = SimpleNamespace(capacity=9, slots=lambda keys: keys - 1)
    model = UniRec(replace(OPTIONS, **options), items, 6, 0, CPU)
    for name in ("network.weights", "vectors"):
        values = model.tables()[name].values
        values.view(-1)[:] = torch.from_numpy(0.5 * np.sin(np.arange(values.numel()) ** 2.0))
    values[NO_SLOT] = 0
    keys = np.array([[0] * 6, [3, 1, 4, 0, 0, 0], [5, 9, 2, 6, 5, 3]])
    times_s = np.tile(1.7e9 - 900 * np.arange(6) ** 3, (3, 1))
    passed = np.tile([[7, 0], [8, 2]], (3, 1, 1))  # which format 1 did not read
    histories = Histories(keys, times_s, np.zeros(3), np.array([False, True, False]), passed)
    assert model.queries(histories) == approx(np.array(expected), abs=2e-4)


def test_dropout_keeps_the_mean_and_only_in_training():
    x = torch.ones(100_000)
    dropped = drop(x, 0.25, Noise(CPU))
    assert ((dropped == 0).float().mean(), dropped.mean()) == approx((0.25, 1), abs=0.01)
    assert drop(x, 0.25, None) is x


def test_curriculum_moves_from_easy_cases_to_hard_ones():
    ease = np.array([0, 1 / 3, 1])
    weights = [enhancement.curriculum_weight(r, ease, OPTIONS) for r in (0, 1 / 3, 1)]
    root = math.sqrt(3) / 2
    assert np.array(weights) == approx(np.array([[0.1, 0.5, 1], [0.5, root, root], [1, root, 0.1]]))
    flat = replace(OPTIONS, curriculum=False)
    assert enhancement.curriculum_weight(0, ease, flat).tolist() == [1, 1, 1]


def test_transfer_waits_and_then_grows():
    options = replace(OPTIONS, transfer_after=1 / 3)
    weights = [enhancement.transfer_weight(r, options) for r in (0, 1 / 3, 2 / 3)]
    assert weights == approx([0, 0, 0.5])


def test_a_low_variance_is_an_easy_case():
    ease = enhancement.Variances().ease(np.array([1e9, 0, 100, 100]))
    assert ease == approx([1 / 8, 7 / 8, 1 / 2, 1 / 2])


def test_thinning_keeps_the_less_frequent_in_order_and_tops_up_at_random():
    full = sequences([[1, 20, 3, 40, 5, 7], [20, 1, 40, 60, 80, -1], [20, 40, -1, -1, -1, -1]])
    toppings = set()
    for seed in range(30):
        thinned = enhancement.thin(full, full.slots >= 20, 3, rng(seed)).trimmed()
        plenty, topped, short = (row[row != NO_SLOT].tolist() for row in thinned.slots)
        assert (plenty, short) == ([1, 3, 5, 7], [20, 40])
        assert topped == [slot for slot in (20, 1, 40, 60, 80) if slot in topped]
        assert len(topped) == 3 and 1 in topped
        assert (thinned.times_s == 1e9 - 5000.0 * thinned.slots)[thinned.present].all()
        toppings.add(tuple(topped))
    assert len(toppings) == 6


def test_neighbour_score_by_hand():
    options = replace(OPTIONS, theta=1, gamma=2)
    gap, popularity, similarity = np.array([[0, math.e - 1], [1, 0.5], [0, 1]])
    assert enhancement.neighbour_scores(gap, popularity, similarity, options) == approx(
        [1 + math.exp(-0.5), 0.5 + math.exp(1 - math.e) + math.exp(1 - math.e / 2)]
    )


def test_neighbours_are_drawn_from_the_best_scored():
    options = replace(OPTIONS, neighbours=2, neighbour_pool=3)
    # Beside three good neighbours, one is distant, one dissimilar and one unpopular.
    links = Links(
        np.array([[4, 1, 5, 2, 6, 3, -1], [-1, -1, 7, -1, -1, -1, -1]]),
        np.array([[9, 9, 1, 9, 1, 9, 99]] * 2),
        np.array([[900, 5, 5, 5, 5, 5, 0]] * 2),
    )
    frequencies = np.array([[80, 80, 80, 80, 0, 80, 0]] * 2)
    drawn = np.array(
        [enhancement.sample_neighbours(links, frequencies, options, rng(n)) for n in range(30)]
    )
    assert {frozenset(pair) for pair in drawn[:, 0]} == set(
        map(frozenset, [(1, 2), (1, 3), (2, 3)])
    )
    assert (drawn[:, 1] == [7, NO_SLOT]).all()


def test_neighbour_aggregation_by_hand():
    own, neighbours = torch.tensor([[1.0, 0]]), torch.tensor([[[math.log(3), 4], [0, 8], [9, 9]]])
    enhanced = enhancement.with_neighbours(own, neighbours, torch.tensor([[True, True, False]]))
    assert enhanced[0].tolist() == approx([1, 0, 0.75 * math.log(3), 5])


def test_sequence_loss_by_hand_moves_only_the_thinned_side():
    alignment = enhancement.Alignment(replace(OPTIONS, size=2))
    alignment.sequence_map.data *= 2
    full, thinned = (torch.tensor([row], requires_grad=True) for row in ([3.0, 0], [1.0, 1]))
    loss = alignment.sequence_losses(full, thinned)
    loss.backward()
    assert loss.item() == (1 + 4) / 2
    assert full.grad is None and thinned.grad.tolist() == [[-2, 4]]


@pytest.mark.parametrize("frequent", [True, False])
@pytest.mark.parametrize(("reads_item", "error"), [(True, [1, -2]), (False, [2, -2])])
def test_item_loss_by_hand_trains_the_map_only_on_frequent_items(frequent, reads_item, error):
    alignment = enhancement.Alignment(replace(OPTIONS, size=2, map_reads_item=reads_item))
    alignment.item_map.data = torch.eye(2).repeat(2, 1) / 2
    own = torch.tensor([[2.0, 0]], requires_grad=True)
    loss = alignment.item_losses(own, torch.tensor([[2.0, 0, 0, 4]]), torch.tensor([frequent]))
    loss.backward()
    assert loss.item() == np.square(error).mean()
    assert own.grad.tolist() == [error]
    assert alignment.item_map.grad.any() == frequent


def test_sampled_softmax_counts_repeats_and_spares_what_was_clicked():
    targets, negatives = torch.tensor([[[2.0], [2]], [[3], [5]]]).log()
    queries = torch.tensor([[[1.0], [1]], [[2], [0]]])  # two views of two clicks
    spared = already_clicked(np.array([1, 2]), np.array([[0, 0], [1, 0]]), items=3)
    offsets = torch.tensor([2.0, 1]).log() - 1e4 * torch.from_numpy(spared)
    chances = [[2 / (2 + 3 + 5 + 3), 2 / (2 + 5)], [4 / (4 + 9 + 25 + 9), 1 / 2]]
    losses = next_click_losses(queries, targets, negatives, offsets)
    assert losses.numpy() == approx(-np.log(chances).mean(0))


@pytest.mark.parametrize("on_host", [True, False])
def test_adagrad_by_hand_and_its_rate_has_a_floor(on_host):
    table, slot = vectors.ItemVectors(4, 2, 0.1, CPU), np.array([2])
    table.begin_on_host(slot, rng())

    def move(gradient):
        before = table[slot]
        if on_host:
            table.step_on_host(slot, np.float32([gradient]))
        else:
            table.step(torch.tensor([NO_SLOT, 2, NO_SLOT]), torch.tensor([gradient] * 3))
        return (table[slot] - before)[0].tolist()

    rate = 0.1 / math.sqrt(vectors.INITIAL_SUM + 5)
    assert move([1.0, -3]) == approx([-rate, 3 * rate], rel=1e-4)
    move([1e3, 0])
    assert move([0, 1.0]) == approx([0, -0.1 / math.sqrt(vectors.MAX_SUM)], rel=1e-4)
    assert not table[np.array([0, 1, 3, NO_SLOT])].any()
    assert move([0.0, 0]) == move([math.nan, 1]) == [0, 0]


@pytest.mark.parametrize(
    "bad",
    [{"size": 0}, {"heads": 3}, {"dropout": 1}, {"popular_share": 1}, {"neighbours": 11}],
    ids=str,
)
def test_bad_options_are_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        UniRecOptions(**bad)
