import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.kernels.columns import Ragged, concat
from freshrank.models.features.quantiles import MAX_FIELDS, QUANTILES, Quantiles
from freshrank.schema import tokens
from freshrank.schema.keys import key_of


def numbers(values, field="price"):
    return Ragged.of([[tokens.number(key_of(field), value) for value in values]])


def buckets(quantiles, values, field="price"):
    return quantiles.bucket(numbers(values, field)).values & tokens.VALUE_MASK


@given(st.lists(st.floats(allow_nan=False), min_size=2))
def test_number_tokens_sort_as_their_numbers_do(values):
    assert (np.diff(numbers(sorted(values)).values) >= 0).all()


def test_a_skewed_field_is_cut_into_buckets_of_equal_count():
    quantiles, values = Quantiles(), np.random.default_rng(0).lognormal(0, 3, 20_000) - 1
    quantiles.observe(numbers(values))
    found = buckets(quantiles, np.sort(values))
    assert (np.diff(found) >= 0).all()
    np.testing.assert_allclose(np.bincount(found), [len(values) / QUANTILES] * QUANTILES, rtol=0.4)


def test_values_that_only_grow_are_sampled_fairly():
    quantiles = Quantiles()
    quantiles.observe(numbers(range(16_000)))
    middles = range(500, 16_000, 1000)
    np.testing.assert_allclose(buckets(quantiles, middles), range(QUANTILES), atol=1)


def test_each_field_has_its_own_edges():
    quantiles = Quantiles()
    quantiles.observe(numbers(range(100), "price"))
    quantiles.observe(numbers(range(1000, 1100), "length"))
    assert buckets(quantiles, [500], "price")[0] == QUANTILES - 1
    assert buckets(quantiles, [500], "length")[0] == 0


def test_categories_and_numbers_already_bucketed_are_left_alone():
    quantiles, row = Quantiles(), numbers(range(50))
    row.values[0] = category = tokens.category(key_of("tag"), key_of("jazz"))
    quantiles.observe(row)
    once, state = row.values.tolist(), quantiles.table.values.tobytes()
    quantiles.observe(row)
    assert once[0] == category
    assert (row.values.tolist(), quantiles.table.values.tobytes()) == (once, state)


def test_fields_beyond_the_cap_fall_in_one_bucket_and_disturb_no_other():
    quantiles = Quantiles()
    for n in range(MAX_FIELDS + 1):
        quantiles.observe(numbers([1, 2, 3], f"field-{n}"))
    assert buckets(quantiles, [0, 9], f"field-{MAX_FIELDS}").tolist() == [0, 0]
    assert buckets(quantiles, [0, 9], "field-0").tolist() == [0, QUANTILES * 3 // 4]


@given(st.lists(st.integers(0, 9), max_size=40))
@settings(deadline=None)
def test_a_bucket_follows_from_the_count_of_smaller_values(seen):
    quantiles = Quantiles()
    quantiles.observe(numbers(seen))
    smaller = np.searchsorted(sorted(seen), range(11))
    assert buckets(quantiles, range(11)).tolist() == list(smaller * QUANTILES // (len(seen) + 1))


def test_a_row_that_is_not_sampled_is_bucketed_and_moves_no_edge():
    quantiles = Quantiles()
    rows = concat([numbers(range(160)), numbers([1000] * 5000), numbers([80])])
    quantiles.observe(rows, np.array([True, False, False]))
    assert (rows.values[-2:] & tokens.VALUE_MASK).tolist() == [15, 7]
