from hypothesis import given
from hypothesis import strategies as st

from freshrank.inputs.topics.ordering import Entry, Ordering
from freshrank.schema.events import BEGINNING

NOW, HORIZON, SETTLE = 10**12, 1000, 2000


def ordering(clock=0):
    return Ordering("ab", clock, HORIZON, SETTLE)


def entries(*times, read_ms=0):
    return [Entry(ts, offset, read_ms, ts) for offset, ts in enumerate(times)]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 5000))), st.randoms())
def test_a_backlog_comes_out_in_order_however_it_is_fetched(events, random):
    unread = {place: sorted(ts for at, ts in events if at == place) for place in "ab"}
    merge, released = ordering(), []
    for _ in range(3 * len(events)):
        place, count = random.choice("ab"), random.randrange(4)
        fetched, unread[place] = unread[place][:count], unread[place][count:]
        merge.add(place, entries(*fetched), at_end=not unread[place])
        released += merge.release(random.randrange(1, 5), NOW)
    for place in "ab":
        merge.add(place, entries(*unread[place]), at_end=True)
    assert released + merge.release(10**6, NOW) == sorted(ts for _, ts in events)


def test_a_partition_at_its_end_does_not_delay_live_events():
    merge = ordering(clock=NOW - 100)
    merge.add("a", entries(NOW - 10**9, NOW - 5, read_ms=NOW), at_end=True)
    assert merge.release(9, NOW) == []
    assert merge.first_waiting_offset("a") == 0
    merge.add("b", [], at_end=True)
    assert merge.release(9, NOW) == [NOW - 10**9, NOW - 5]


def test_an_old_log_that_is_being_sent_now_waits_for_its_other_partitions():
    merge = ordering()
    merge.add("a", entries(30, 40, read_ms=NOW), at_end=True)
    merge.add("b", [], at_end=True)
    assert merge.release(9, NOW + 1) == []
    merge.add("b", entries(10, 35, read_ms=NOW + 50), at_end=True)
    assert merge.release(9, NOW + 50 + SETTLE) == [10, 30, 35, 40]


def test_one_absurd_timestamp_does_not_keep_its_partition_waiting():
    merge = ordering()
    merge.add("a", entries(10, 10**9), at_end=False)
    merge.add("b", entries(20, 40, 60), at_end=True)
    assert merge.release(9, NOW) == [10]
    merge.add("a", entries(BEGINNING, 30, 50), at_end=True)
    assert merge.release(9, NOW) == [20, 10**9, BEGINNING, 30, 40, 50, 60]
    assert merge.clock == 60


def test_attributes_go_before_any_event():
    merge = ordering()
    merge.add("a", entries(1, 2), at_end=True)
    merge.add("b", entries(BEGINNING), at_end=False)
    assert merge.release(9, NOW) == [BEGINNING]
