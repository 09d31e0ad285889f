import numpy as np

from freshrank.config import Settings
from freshrank.core.serving.refreshing import Schedule

AS_OF = np.array([7000])


def due_s(count, **given):
    schedule, times = Schedule(Settings(**given)), [AS_OF]
    for _ in range(count):
        times.append(schedule.first_after(AS_OF, times[-1]))
        assert schedule.last_until(AS_OF, times[-1]) == times[-1]
        assert schedule.last_until(AS_OF, times[-1] - 1) == times[-2]
    return [int(at[0] - AS_OF[0]) // 1000 for at in times[1:]]


def test_a_list_is_due_once_its_window_is_learned_and_then_ever_more_seldom():
    assert due_s(5) == [68, 3 * 60, 12 * 60, 27 * 60, 48 * 60]


def test_a_long_window_holds_up_none_of_the_other_times():
    assert due_s(5, window="10m", list_lifetime="2m") == [120, 480, 608, 1080, 1920]


def test_a_lifetime_of_nothing_is_a_second():
    assert due_s(3, list_lifetime=0) == [1, 4, 9]
