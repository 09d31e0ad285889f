"""However little memory the records have, and however seldom they are saved, nothing changes."""

from contextlib import closing

import numpy as np
import pytest

from freshrank.core.joining.partition import Partition
from freshrank.kernels.columns import flatten
from freshrank.schema.events import CLICK, IMPRESSION, NEVER, NO_EVENTS, Events
from freshrank.state.store import Store
from freshrank.state.users import cache
from tests.driver import small_settings

USERS = [f"user-{number}" for number in range(400)]
SHARES_OF_A_MEGABYTE = 32


def batches():
    random = np.random.default_rng(0)
    for second in range(60):
        users = [USERS[number] for number in (random.random(150) ** 2 * len(USERS)).astype(int)]
        items = [f"item-{number}" for number in random.integers(8, size=len(users))]
        events = Events.of(IMPRESSION if second % 3 else CLICK, users, items, 1000 * second)
        events.rows["at"] = 1000 * second
        yield events, 1000 * second, 0
    yield NO_EVENTS, 60_000, NEVER


def run(folder, cache_mb, step, *, reopen_at=None):
    """Returns the examples and previews, and all that the store then holds."""
    settings = small_settings(window="5s", horizon="20s", user_cache_mb=cache_mb)
    told = []
    with closing(Store(folder)) as store:
        partition = Partition(store, settings, of=SHARES_OF_A_MEGABYTE)
        for number, batch in enumerate(batches()):
            if number == reopen_at:
                partition.save()
                store.commit()
                partition = Partition(store, settings, of=SHARES_OF_A_MEGABYTE)
            preview = partition.serving_features([USERS[0], USERS[-1], "nobody"], batch[0])
            examples = step(partition, *batch)
            store.commit()
            arrays = flatten(preview, "now") | flatten(examples.views, "views")
            told.append([examples.steps.tobytes(), *(raw.tobytes() for raw in arrays.values())])
        partition.save()
        store.commit()
        return told, dict(store.committed_items(b""))


@pytest.mark.parametrize("step", [Partition.apply, Partition.advance])
@pytest.mark.parametrize(("cache_mb", "reopen_at"), [(1, None), (1, 31), (4, None), (64, 31)])
def test_a_small_cache_gives_the_same_examples_and_records(tmp_path, step, cache_mb, reopen_at):
    expected = run(tmp_path / "roomy", 64, Partition.apply)
    assert run(tmp_path / "small", cache_mb, step, reopen_at=reopen_at) == expected


def test_the_cache_keeps_to_its_bound_though_strangers_are_asked_about(tmp_path):
    with closing(Store(tmp_path)) as store:
        records = cache.RecordCache(store, max_bytes=16_000)
        for first in range(0, 5000, 10):
            keys = np.arange(first, first + 10)
            slots = records.slots(keys, keys.astype(str).astype(object))
            assert not records.read(slots)["size"].any()
            assert slots.max() < 120
            records.trim()
        assert store.uncommitted == {}


def test_a_bound_beyond_the_machines_memory_is_not_reserved_at_once(tmp_path):
    with closing(Store(tmp_path)) as store:
        partition = Partition(store, small_settings(user_cache_mb=1 << 40))
        partition.apply(*next(batches()))
        assert partition.progress.users == len(set(next(batches())[0].user_names))
