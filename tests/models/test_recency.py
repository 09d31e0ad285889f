import math

import pytest

from freshrank.models.features import recency
from freshrank.schema.features import CLICKS, UNCLICKS, UserFeatures


def test_a_users_recent_past_gives_the_hand_worked_inputs():
    views = UserFeatures.blank(1, 2)
    views.facts["closed"], views.facts["open"], views.facts["since_shown_ms"] = 5, 2, 10_000
    views.facts["outcomes"] = [0b01101, 0b10000]
    views.history[0, [CLICKS, UNCLICKS], 0], views.ages_s[0, :, 0] = 7, [99, 3, 0]
    clicks, dislikes = [1 / 2, 1 / 4, *[1 / 6] * 3], [-1 / 2, -3 / 4, *[-3 / 6] * 3]
    since_shown = [math.log(11) / 5 - 1, 1 / math.e, 0]
    since_last = [math.log(100) / 5 - 1, 3, -1]
    expected = [*clicks, *dislikes, *since_shown, *since_last, math.log(6) / 3, math.log(3)]
    assert recency.describe(views)[0] == pytest.approx(expected, abs=1e-6)


def test_a_user_never_seen_has_no_rates_and_unknown_times():
    views = UserFeatures.blank(1, 2)
    views.facts["since_shown_ms"] = -1
    assert recency.describe(views)[0].tolist() == [0] * 10 + [3, 0, 0, 3, 3, 3, 0, 0]
