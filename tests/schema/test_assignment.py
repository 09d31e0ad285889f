import numpy as np

from freshrank.schema.assignment import BUCKETS, Assignment, buckets_of
from freshrank.schema.keys import keys_of


def owners(*changes):
    split = Assignment(serving=["b", "c"])
    for shares in changes:
        split = split.with_shares(shares)
    return split.owners()


def test_only_the_users_of_a_changed_share_move():
    first = {"b": 0.05, "c": 0.2}
    before = owners(first)
    assert [(before == arm).sum() for arm in ("b", "c", "control")] == [500, 2000, 7500]
    for shares, moves in [
        ({"b": 0.5, "c": 0.2}, {("control", "b"): 4500}),
        ({"b": 0.05, "c": 0.1}, {("c", "control"): 1000}),
        ({"c": 0.2}, {("b", "control"): 500}),
    ]:
        pairs = list(zip(before, owners(first, shares), strict=True))
        assert {pair: pairs.count(pair) for pair in set(pairs) if pair[0] != pair[1]} == moves


def test_users_spread_evenly_over_the_buckets():
    counts = np.bincount(buckets_of(keys_of(map(str, range(50 * BUCKETS)))), minlength=BUCKETS)
    assert 0.95 < counts.var() / counts.mean() < 1.05
