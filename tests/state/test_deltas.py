"""A log of deltas stays small, and gives the store back under any compaction and any crash."""

from contextlib import closing
from itertools import islice
from random import Random

import msgspec
import pytest

from freshrank.core.joining.merge import in_order
from freshrank.core.joining.partition import Partition
from freshrank.embedded.inbox import as_events
from freshrank.messages import Feedback
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION
from freshrank.state import deltas
from freshrank.state.store import Store
from tests.changelog import Traffic, values_in
from tests.driver import small_settings

KEYS = [b"progress", b"user:a", b"user:a:0001", b"user:ab", b"user:+6:user:a:0001"]
START_MS = 1_800_000_000_000
KAFKA_BYTES_PER_RECORD = 10


class Log:
    """A compacted partition: its records by offset."""

    def __init__(self):
        self.records, self.end = {}, 0

    def commit(self, store, **options):
        """As a worker does. Returns the records."""
        records, local = deltas.encode(store, **options)
        self.records.update(enumerate(records.items(), self.end))
        self.end += len(records)
        store.commit(local | {b"offset": b"%d" % self.end})
        return records

    def latest(self):
        return {key: value for key, value in dict(self.records.values()).items() if value}

    def compact(self, random):
        """Drop any of the records that have a later one, which is more than Kafka would dare."""
        last, share = {key: at for at, (key, _) in self.records.items()}, random.random()
        for at, (key, _) in list(self.records.items()):
            if at < last[key] and random.random() < share:
                del self.records[at]

    def restore(self, store, random, *, dies=False):
        while (start := int(store.get(b"offset") or 0)) < self.end:
            stop = min(start + random.randrange(1, 60), self.end)
            records = [self.records[at] for at in range(start, stop) if at in self.records]
            deltas.copy(store, records, {b"offset": b"%d" % stop})
            if random.random() < 0.2:
                self.compact(random)
            if dies and random.random() < 0.2:
                return
        if dies:
            store.write = dying(store.write, after=random.randrange(3))
        try:
            assert deltas.fold(store) == 0
        except InterruptedError:
            assert dies
        finally:
            vars(store).pop("write", None)


def dying(function, after):
    calls = iter(range(after))

    def call(*arguments):
        if next(calls, None) is None:
            raise InterruptedError
        function(*arguments)

    return call


def changed(value, random):
    """Mostly a small edit; at times an erasure, or a value that is small or quite new."""
    luck = random.random()
    if luck < 0.04:
        return None
    if luck < 0.1 or not value:
        return random.randbytes(random.choice([5, 800, 2000, 20_000]))
    at, unit = random.randrange(len(value)), random.choice([1, 8, 8])
    added = random.randbytes(unit * random.randrange(1, 4))
    return value[:at] + added + value[at + unit * random.randrange(3) :]


@pytest.mark.parametrize("seed", range(8))
def test_each_owner_in_turn_restores_the_last_commit_exactly(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(deltas, "_FOLDED_BYTES_AT_ONCE", 1)
    random, log, truth, kinds = Random(seed), Log(), {}, set()
    stores = [Store(tmp_path / str(number)) for number in range(3)]
    for turn in range(40):
        log.restore(random.choice(stores), random, dies=True)
        if turn % 10 == 9:
            stores.pop(0).close()
            stores.append(Store(tmp_path / f"empty-{turn}"))
        store = random.choice(stores)
        log.restore(store, random)
        assert values_in(store) == {key: value for key, value in truth.items() if value}
        for _ in range(random.randrange(12)):
            for key in random.sample(KEYS, 3):
                store.uncommitted[key] = truth[key] = changed(truth.get(key), random)
            records = log.commit(store, in_bulk=random.random() < 0.1)
            kinds |= {(key[:1] == b"+", value is None) for key, value in records.items()}
        held = [delta for _, own in deltas.held_deltas(store) for delta in own]
        assert log.latest().keys() == {*values_in(store), *held}
        for key in KEYS[1:]:
            own = [v for k, v in log.latest().items() if k[:-4] == b"+%x:%b:" % (len(key), key)]
            assert sum(map(len, own)) <= len(truth.get(key) or b"")
    assert len(kinds) == 4  # values and deltas, and tombstones of both

    store.uncommitted.update(dict.fromkeys(KEYS))
    log.commit(store)
    assert log.latest() == {}
    for other in stores:
        log.restore(other, random)
        assert [key for key, _ in other.committed_items(b"")] == [b"offset"]
        other.close()


def test_a_value_whose_delta_is_lost_stays_as_it_was_before_and_can_still_be_erased(tmp_path):
    log, versions = Log(), [Random(0).randbytes(4000)]
    with closing(Store(tmp_path / "writer")) as store:
        for number in range(4):
            versions.append(b"change %d" % number + versions[-1])
            store.uncommitted[b"user:a"] = versions[-1]
            log.commit(store)
    with closing(Store(tmp_path / "reader")) as store:
        deltas.copy(store, [log.records[at] for at in (0, 1, 3)], {})
        assert deltas.fold(store) == 1
        assert store.get_many([b"user:a", deltas.BROKEN_KEY]) == [versions[2], b"1"]
        store.uncommitted[b"user:a"] = None
        log.commit(store)
    assert log.latest() == {}


def test_a_backlog_has_deltas_only_for_large_values(tmp_path):
    with closing(Store(tmp_path)) as store:
        log, values = Log(), {b"user:s": bytes(4000), b"user:l": bytes(60_000)}
        for added in b"", b"one word":
            store.uncommitted.update({key: value + added for key, value in values.items()})
            records = log.commit(store, in_bulk=True)
    assert list(records) == [b"+6:user:l:0001", b"user:s"]


@pytest.mark.parametrize(
    ("traffic", "blocked"),
    [
        pytest.param(Traffic(), 0, id="single impressions"),
        pytest.param(Traffic(per_hour=20), 0, id="a rare user"),
        pytest.param(Traffic(has_ids=False, click_rate=0.5), 0, id="no ids, many clicks"),
        pytest.param(Traffic(has_contexts=True), 0, id="contexts"),
        pytest.param(Traffic(per_hour=120, slate=10, has_contexts=True), 0, id="slates"),
        pytest.param(Traffic(per_hour=240, slate=50), 0, id="a full journal"),
        pytest.param(Traffic(), 10_000, id="blocked items"),
    ],
)
def test_from_one_rewrite_to_the_next_the_log_grows_by_under_15_times_the_input(
    tmp_path, traffic, blocked
):
    """One user and a commit for each of their changes, which leaves Kafka's batches some room."""
    seconds, log, sizes = enumerate(traffic.seconds(START_MS)), Log(), []

    def apply(some, dislikes=()):
        shown, clicks = ([one for _, second in some for one in second[n]] for n in (0, 1))
        sources = list(map(as_events, (IMPRESSION, CLICK, DISLIKE), (shown, clicks, dislikes)))
        for events in sources:
            events.rows["at"] = events.rows["ts"]
        partition.apply(in_order(sources), START_MS + 1000 * some[-1][0])
        return sum(len(msgspec.json.encode(one)) for one in (*shown, *clicks))

    with closing(Store(tmp_path)) as store:
        partition = Partition(store, small_settings())
        dislikes = [Feedback("user-0", f"spam-{n}", START_MS - 7_200_000) for n in range(blocked)]
        apply(list(islice(seconds, 3700)), dislikes)
        records = log.commit(store)
        while not sizes or b"user:user-0" not in records:
            second = next(seconds)
            if any(second[1]) or partition._cache.due(START_MS + 1000 * second[0]).size:
                input_bytes, records = apply([second]), log.commit(store)
                own = (len(k) + len(v or b"") + KAFKA_BYTES_PER_RECORD for k, v in records.items())
                sizes.append((input_bytes, sum(own)))
        input_bytes, log_bytes = map(sum, zip(*sizes, strict=True))
    assert log_bytes <= 15 * input_bytes
