"""Every table has a rule, and the rules give hand-worked results."""

import numpy as np
import pytest
import torch

from freshrank.core.sharing import merges
from freshrank.core.sharing.rows import AGREED, SharedRows
from freshrank.core.sharing.rules import Rule, When, rules_for
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.models.features.counters import Counters
from freshrank.models.linear.blocks import Block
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


def test_an_items_share_of_its_traits_counts_once_however_many_renew_it():
    # Its own part is 4. One trainer steps it by 1 and the other by 2, and both find a share of 3.
    vectors, sums, shares = (
        merges.Clash(*(np.array([float(one)]) for one in own), np.ones(1))
        for own in ((4 + 2 + 3, 4 + 1 + 3, 4 + 1), (5, 4, 3), (3, 3, 1))
    )
    merges.inherited(vectors, sums, shares)
    assert (vectors.new, sums.new, shares.new) == (4 + 1 + 2 + 3, 6, 3)


def test_a_row_that_all_trainers_have_is_still_owed_to_the_workers():
    table = ArrayTable(2, np.int64)
    table.dirty[1] = AGREED
    assert tables.snapshot({"t": table}, CHANGED)["t.rows"].tolist() == [1]
