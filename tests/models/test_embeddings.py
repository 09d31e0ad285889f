import numpy as np
import pytest
import torch

from freshrank.kernels.columns import Ragged
from freshrank.models.features.fields import field_bags
from freshrank.models.nn.embeddings import (
    INITIAL_SUM,
    MAX_SUM,
    Bags,
    Embeddings,
)
from freshrank.schema.features import Batch

ROWS = 8


def on_device(bags):
    """With stale rows after the end, as a padded minibatch has."""
    return Bags.of(torch.from_numpy(bags.sizes), torch.tensor([*bags.values, 3, 3]), ROWS)


@pytest.fixture(params=["host", "device"])
def step(request):
    embeddings = Embeddings(ROWS, 2, 0.5, torch.device("cpu"))

    def change(bags, gradient):
        vectors, bags = embeddings.vectors.values.zero_(), Ragged.of(bags)
        embedded = embeddings.read(bags if request.param == "host" else on_device(bags))
        embedded.train(torch.tensor(gradient, dtype=torch.float32))
        return vectors.numpy()

    return change


def test_a_step_moves_only_the_rows_read_and_sums_over_repeats(step):
    expected = np.zeros((ROWS + 1, 2))  # each reading adds the mean square, 5, to the row's sum
    expected[3] = -0.5 * np.array([2, 6]) / np.sqrt(10 + INITIAL_SUM)
    expected[5] = -0.5 * np.array([1, 3]) / np.sqrt(5 + INITIAL_SUM)
    assert step([[3], [3], [5], []], [[1, 3]] * 4) == pytest.approx(expected)


def test_the_rows_of_a_bag_share_its_gradient(step):
    expected = np.zeros((ROWS + 1, 2))
    expected[[1, 4]] = -0.5 * np.array([1, 3]) / np.sqrt(5 + INITIAL_SUM)
    assert step([[], [1, 4]], [[7, 7], [2, 6]]) == pytest.approx(expected)


def test_a_gradient_that_is_not_finite_moves_nothing(step):
    change = step([[1], [2], [4]], [[np.nan, 1], [1e30, 1], [1, 1]])
    assert np.flatnonzero(change.any(1)).tolist() == [4]


def test_a_rows_learning_rate_never_sinks_below_a_floor(step):
    step([[3]], [[1e5, 1e5]])
    assert step([[3]], [[1, 1]])[3] == pytest.approx(-0.5 / MAX_SUM**0.5, rel=0.01)


@pytest.mark.parametrize("size", [1, 8, 19])
def test_a_bag_reads_as_the_mean_of_its_rows_and_an_item_as_their_signed_sum(size):
    embeddings, bags = (
        Embeddings(ROWS, size, 0.5, torch.device("cpu")),
        Ragged.of([[1, 2, 2], [], [8]]),
    )
    signatures = embeddings.read(Ragged.of(np.arange(ROWS + 1)[:, None]), as_items=True).vectors
    assert (signatures[:, :-1].abs() == 0.5).all() and not signatures[:, -1].any()
    table = embeddings.vectors.values.normal_()
    means = torch.stack([table[[1, 2, 2]].mean(0), torch.zeros(size), table[8]])
    signed = table + signatures
    items = torch.stack([signed[[1, 2, 2]].sum(0) / 3**0.5, torch.zeros(size), signed[8]])
    for given in (bags, on_device(bags)):
        torch.testing.assert_close(embeddings.read(given).vectors, means)
        torch.testing.assert_close(embeddings.read(given, as_items=True).vectors, items)


def test_each_field_and_sequence_of_the_chosen_rows_gets_a_bag():
    attributes = Ragged.of([[], [3, 12, -5]])  # a word or a vector is negative, and has no row
    batch = Batch.blank(2, 3)._replace(item=np.array([0, 2]), attributes=attributes)
    batch.views.facts["user"], batch.views.history[1, 0, :2] = 2, [8, 7]
    bags = field_bags(batch, np.array([1, 0]), ROWS, np.array([True]))
    rows = [bags.row(bag).tolist() for bag in range(12)]
    assert rows[:6] == [[6], [3], [4, 5], [], [], [1, 8]]
    assert rows[6:] == [[6], [], [], [], [], []]
