"""Every table has a rule, and the rules give hand-worked results."""

import numpy as np
import pytest
import torch

from freshrank.core.sharing import merges
from freshrank.core.sharing.partitions import round_starts
from freshrank.core.sharing.rows import AGREED, SharedRows
from freshrank.core.sharing.rules import Rule, When, rules_for
from freshrank.core.sharing.shares import Costs, Dealer, Shares
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.kernels.tables import BLANK, CHANGED, SHIPPED, ArrayTable
from freshrank.models.features.counters import Counters
from freshrank.models.linear.blocks import Block
from freshrank.schema.examples import STEP, Step
from freshrank.state.items.catalogue import Catalogue
from tests.driver import small_settings
from tests.faulty_ranker import Faulty
from tests.simulated_log import KINDS


class WithBuffers(Faulty):
    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("seen", torch.zeros(1))


def test_every_table_has_a_rule_and_a_new_one_is_refused():
    settings = small_settings(
        model="dfn",
        feedback=KINDS,
        attributes={"title": "text", "emb": "vector"},
        arms={"b": {"model": "ftrl"}, "c": {"model": WithBuffers}},
    )
    trainer = Trainer(settings, Catalogue(10, settings.declared))
    names = list(trainer._tables())
    assert not trainer.roster.troubles() and any(name.endswith(".buffers") for name in names)
    assert sorted(name for own in rules_for(names) for name in own) == sorted(names)
    with pytest.raises(FreshrankError, match=r"trainers share model\.novelty"):
        rules_for([*names, "model.novelty"])


def merged(merge, base, *changed):
    """What every trainer's one row holds, after each has set it to its own of `changed`."""
    base, sides = np.asarray(base), []
    for row in changed:
        table = ArrayTable((1, *base.shape), base.dtype)
        table.values[0], table.dirty[0] = base, CHANGED
        sides.append(SharedRows({"t": table}, Rule(When.EACH_ROUND, merge)))
        assert not sides[-1].changes()
        table.values[0], table.dirty[0] = row, CHANGED
    parcels = [side.changes() for side in sides]
    for side in sides:
        side.merge([side.within({k: v.copy() for k, v in one.items()}) for one in parcels])
        assert not side.changes() and side.tables[0].dirty[0] == AGREED
    assert len({side.tables[0].values.tobytes() for side in sides}) == 1
    return sides[0].tables[0].values[0]


@pytest.mark.parametrize(
    ("merge", "expected"),
    [
        (merges.added, 10 + 1 + 2 + 3 - 2),
        (merges.averaged, 10 + 4 / 4),
        (merges.stepped, 10 + 4 / 2),
        (merges.greatest, 13),
        (None, 8),
    ],
)
def test_four_changes_of_one_number(merge, expected):
    assert merged(merge, 10.0, 11, 12, 13, 8) == pytest.approx(expected)


def test_a_precision_that_all_have_lowered_stays_above_0():
    found = merged(merges.tuned, [[8.0, 1]], *[[[2, 3]]] * 4)
    assert found[0] == pytest.approx([8 / 4**2, 1 + 4 * 2 / 2])


@pytest.mark.parametrize(("n", "expected"), [(90, [10 + 6, 120]), (400, [10 + 6 / 3, 100])])
def test_sums_add_up_unless_all_have_lowered_n_to_its_most(n, expected):
    found = merged(merges.accumulated, [[10.0, n]], [[11, 100]], [[12, 100]], [[13, 100]])
    assert found[0] == pytest.approx(expected)


def counter(check, seen, hits, precision, weighted_mean, at_s=0):
    kind = Counters(4, Block("", (0,))).table.values.dtype
    return np.array((check, seen, [hits], [precision], [weighted_mean], at_s), kind)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((7, 12, 5, 3, 2), (7, 13, 4, 4, -1), (7, 15, 5, 5, 0)),  # one feature: all adds up
        ((9, 1, 1, 1, 2), (9, 2, 0, 1, 3), (9, 3, 1, 2, 5)),  # both gave the slot to a new one
        ((9, 2, 1, 1, 2), (8, 1, 0, 1, 3), (9, 2, 1, 1, 2)),  # to two: the more seen stays
        ((7, 13, 5, 1, 0, 60), (7, 11, 4, 1, 1, 90), (7, 13, 5, 1, 0, 60)),  # it has drifted
    ],
)
def test_two_changes_of_one_counter(first, second, expected):
    found = merged(merges.counted, counter(7, 10, 4, 2, 1), counter(*first), counter(*second))
    assert found.tobytes() == counter(*expected).tobytes()


@pytest.mark.parametrize("size", [1, 7, 8, 64, 71, 5003])
@pytest.mark.parametrize("share", [0.01, 1])
def test_exactly_the_changed_rows_are_sent(size, share):
    random, table = np.random.default_rng(size), ArrayTable((size, 3), np.int16)
    shared = SharedRows({"t": table}, Rule(When.EACH_ROUND))
    table.values[:] = random.integers(1000, size=(size, 3))
    table.dirty[:] = random.choice([BLANK, SHIPPED, AGREED], size)
    rows = np.union1d(np.flatnonzero(random.random(size) < share), [size - 1])
    table.dirty[rows] = CHANGED
    np.testing.assert_equal(shared.within(shared.changes()), (rows, [table.values[rows]]))


@pytest.mark.parametrize(
    ("trainers", "given", "costs", "expected"),
    [
        (2, {"learned_retrieval": False}, (2, 8, 0), [4, 4]),
        (3, {"learned_retrieval": False}, (2, 8, 0), [2, 3, 3]),
        (2, {}, (2, 8, 4), [5, 3]),  # 2 + 5 and 4 + 3
        (2, {}, (2, 8, 1), [4, 4]),  # UniRec is learned while the leader publishes
        (2, {}, (2, 8, 4, 4), [8, 0]),  # merging costs more than it saves
        (4, {}, (1, 8, 4), [2, 3, 3, 0]),
        (4, {"unirec_apart": True}, (2, 8, 0.1), [2, 3, 3, 0]),
        (8, {}, (0, 8, 0.1), [1] * 8),
    ],
)
def test_partitions_are_dealt_so_that_all_end_together(trainers, given, costs, expected):
    assert Dealer(small_settings(**given), trainers, 8).best(Costs(*costs)) == expected


def test_partitions_move_only_for_a_clear_gain_and_ever_more_rarely():
    dealer, even = Dealer(small_settings(), 2, 8), Shares([4, 4])
    dealer.note(Costs(0.1, 0.5, 3))
    assert not dealer.better_than(even)  # too little to go by
    dealer.note(Costs(0.1, 0.5, 3))
    assert (apart := dealer.better_than(even)) == Shares([8, 0], 1)
    dealer.note(Costs(1, 4, 0))
    assert not dealer.better_than(apart)
    dealer.note(Costs(1, 4, 0))
    assert dealer.better_than(apart) == Shares([4, 4], 2)
    dealer.note(Costs(40, 80, 52))  # 92, against 90 with one partition fewer
    assert not dealer.better_than(even)


@pytest.mark.parametrize(
    ("per_ms", "learned", "trainers", "studied", "expected"),
    [
        (0.1, 10**6, 2, 1, 1024),
        (0.1, 10**6, 2, 0.1, 1024),  # the feed has just become quiet
        (2, 10**6, 2, 1, 2048),
        (2, 10**6, 2, 0.5, 4096),
        (2, 10**6, 2, 0.1, 8192),
        (2, 10**6, 8, 0.1, 4096),
        (2, 0, 2, 0.1, 256),
    ],
)
def test_the_labels_in_a_round(per_ms, learned, trainers, studied, expected):
    steps = np.zeros(16_384, STEP)
    steps["kind"], steps["at"] = Step.CLOSED, np.arange(len(steps)) / per_ms
    assert set(np.diff(round_starts(steps, learned, trainers, studied))) == {expected}


def test_a_row_that_all_trainers_have_is_still_owed_to_the_workers():
    table = ArrayTable(2, np.int64)
    table.dirty[1] = AGREED
    assert tables.snapshot({"t": table}, CHANGED)["t.rows"].tolist() == [1]
