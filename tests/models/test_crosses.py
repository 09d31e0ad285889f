import numpy as np
import pytest

from freshrank.kernels.columns import Ragged
from freshrank.models.features import crosses
from freshrank.schema.features import CLICKS, Batch


def row_with(contexts, attributes, profile, clicked):
    """Twice, so that a wrong size for the first would spoil the second."""
    batch = Batch.blank(2, 4)
    batch.views.history[:, CLICKS, :clicked] = 7
    context, profile, attributes = (
        Ragged.of([range(1, count + 1)] * 2) for count in (contexts, profile, attributes)
    )
    views = batch.views._replace(context=context, profile=profile)
    return batch._replace(views=views, attributes=attributes)


@pytest.mark.parametrize(
    ("sizes", "crossed_clicks", "crossed", "clicks"),
    [((0, 0, 0, 0), 5, 0, 0), ((2, 3, 1, 4), 3, 6, 3), ((9, 40, 2, 4), 9, 8 * 32, 4)],
)
def test_a_row_has_each_cross_up_to_the_caps(sizes, crossed_clicks, crossed, clicks):
    contexts, attributes, profile, _ = sizes
    expected = [1] * 5 + [contexts] * 3 + [attributes] * 2 + [crossed, profile, clicks] + [1] * 5
    expected += [profile * min(attributes, 32), profile]
    expected += [0] * (crosses.USER_ATTRIBUTE_NOW - len(expected)) + [min(attributes, 8)]
    features = crosses.crosses(row_with(*sizes), crossed_clicks)
    assert features.starts.tolist() == [0, sum(expected), 2 * sum(expected)]
    for groups in np.split(features.groups, 2):
        assert np.bincount(groups, minlength=len(expected)).tolist() == expected


def test_a_crowded_group_shares_out_its_speed():
    features = crosses.crosses(row_with(0, 40, 0, 0), 0)
    assert set(features.values[features.groups == crosses.ATTRIBUTE]) == {0.5 * (10 / 40) ** 0.5}
