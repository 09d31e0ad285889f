"""Users' records that the released commit itself has written, with windows open, open whole."""

import shutil
from contextlib import closing
from pathlib import Path
from random import Random

import msgspec
import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from freshrank.core.joining.merge import in_order
from freshrank.core.joining.partition import Partition
from freshrank.embedded.inbox import as_events
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import flatten
from freshrank.messages import Feedback, Impression, UserUpdate
from freshrank.migration import examples as examples_migration
from freshrank.migration import users as migration
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION, NEVER, NO_EVENTS, PROFILE
from freshrank.schema.examples import exposure_in
from freshrank.schema.features import EXPOSURE, UserFeatures
from freshrank.state import deltas
from freshrank.state.store import FORMAT_KEY, Store
from freshrank.state.users.exposure import exposure_of
from freshrank.streams.topics import wire
from tests import released
from tests.changelog import values_in
from tests.driver import small_settings

SETTINGS = {"window": "30s", "horizon": "100s"}
USERS = [f"user-{number}" for number in range(6)]
STOP_MS, END_MS = 300_000, 400_000

RELEASED_WORKER = f"""
from pathlib import Path
import msgspec
from freshrank.config import load_settings
from freshrank.core.merge import in_order
from freshrank.core.partition import Partition
from freshrank.decoding import to_events
from freshrank.messages import Feedback, Impression, UserUpdate
from freshrank.state.store import Store

sources = []
for kind, sent in msgspec.json.decode(sys.stdin.read()):
    sent = msgspec.convert(sent, list[[Feedback, Feedback, Impression, UserUpdate][kind]])
    sources.append(events := to_events(kind, sent, range(len(sent)), [1 << 60] * len(sent)))
    events.rows["at"] = 0 if kind == 3 else events.rows["ts"]
store = Store(Path(sys.argv[1]))
Partition(store, load_settings(**{SETTINGS})).apply(in_order(sources), {STOP_MS})
store.commit()
store.close()
"""


def traffic(after_ms, through_ms):
    """By kind. Feedback comes in time, late, twice, or with no impression."""
    random, sent = Random(0), {IMPRESSION: [], CLICK: [], DISLIKE: []}
    for ts in range(1000, END_MS, 500):
        user, items = random.choice(USERS), [f"item-{n}" for n in random.sample(range(200), 3)]
        context = {"tab": random.choice("abc")}
        sent[IMPRESSION].append(Impression(user, items, ts=ts, id=f"i{ts}", context=context))
        for kind in random.choices([CLICK, CLICK, DISLIKE], k=random.randrange(3)):
            item, later = random.choice([*items, "unseen"]), ts + random.randrange(1, 60_000)
            sent[kind].append(Feedback(user, item, later, id=f"f{ts}"))
    found = {kind: [m for m in own if after_ms < m.ts <= through_ms] for kind, own in sent.items()}
    if not after_ms:
        found[PROFILE] = [UserUpdate(user, {"name": user, "age": 30}) for user in USERS[::2]]
    return found


def apply(partition, after_ms, through_ms):
    sources = [as_events(kind, own) for kind, own in traffic(after_ms, through_ms).items()]
    for rows in (events.rows for events in sources):
        rows["at"] = np.where(rows["kind"] == PROFILE, 0, rows["ts"])
    return partition.apply(in_order(sources), through_ms)


def all_that_follows(store):
    """What a partition serves and tells the trainer from the stop on, and what it counts."""
    partition = Partition(store, small_settings(**SETTINGS))
    partition.progress.joined, partition.progress.unjoined = 0, {}  # format 1 did not count these
    before = partition.serving_features(USERS)
    assert before.views.facts["open"].all()
    assert before.excluded.sizes.all()
    told = before, apply(partition, STOP_MS, END_MS), partition.apply(NO_EVENTS, END_MS, NEVER)
    for one in told[1:]:  # format 1 knew too little for these
        one.steps[list(EXPOSURE.names)] = 0
    arrays = [part for one in told[1:] for part in (one.steps, one.views)]
    arrays += (one._replace(seen=one.as_of) for one in (before, partition.serving_features(USERS)))
    raw = [[part.tobytes() for part in flatten(one, "").values()] for one in arrays]
    skipped = {why: count for why, count in partition.progress.skipped.items() if count}
    return raw, msgspec.structs.replace(partition.progress, skipped=skipped)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    sent = msgspec.json.encode(list(traffic(0, STOP_MS).items())).decode()
    released.run(released.check_out(), folder / "users", code=RELEASED_WORKER, input=sent)
    return folder / "users"


@pytest.fixture
def old(made):
    with closing(Store(Path(shutil.copytree(made, "old")))) as store:
        yield store


@pytest.fixture
def expected():
    """Had today's code been there from the start."""
    with closing(Store(Path("new"))) as store:
        apply(Partition(store, small_settings(**SETTINGS)), 0, STOP_MS)
        store.commit()
        return all_that_follows(store)


@pytest.mark.parametrize("writes", [0, 1, 2, 3])
def test_a_folder_goes_on_as_if_it_were_new_wherever_its_upgrade_is_killed(
    old, expected, monkeypatch, writes
):
    left, write = iter(range(writes)), old.write
    with monkeypatch.context() as patch:
        patch.setattr(migration, "_USERS_AT_ONCE", 2)
        patch.setattr(old, "write", lambda changes: (next(left), write(changes)))
        with pytest.raises(StopIteration):
            migration.upgrade_store(old)
    with closing(Store(Path(shutil.copytree(old.folder, "killed")))) as store:
        assert all_that_follows(store) == expected


def test_an_old_record_remembers_the_showings_and_clicks_that_it_held(old):
    with closing(Store(Path("new"))) as store:
        apply(partition := Partition(store, small_settings(**SETTINGS)), 0, STOP_MS)
        whole = partition.serving_features(USERS)
    served = Partition(old, small_settings(**SETTINGS)).serving_features(USERS)
    for user in range(len(USERS)):
        truth, seen = whole.seen.row(user), served.seen.row(user)
        assert np.isin(served.views.history[user, ::2], [0, *seen["item"]]).all()
        recent = truth[(truth["shown"] > 0) & (truth["since_shown_s"] < 100)]
        found = exposure_of(served.seen, np.full(len(recent), user), recent["item"])
        assert len(recent) > 30
        assert (found["since_shown_s"] == recent["since_shown_s"]).all()
        assert ((found["shown"] >= 1) & (found["shown"] <= recent["shown"])).all()
        assert found["shown"].max() > 1
        clicked = truth[(truth["since_clicked_s"] >= 0) & (truth["since_clicked_s"] < 200)]
        found = exposure_of(served.seen, np.full(len(clicked), user), clicked["item"])
        assert (found["since_clicked_s"] == clicked["since_clicked_s"]).all()


def test_an_old_example_gets_the_exposure_that_its_view_shows():
    views = UserFeatures.blank(1, 2)
    views.history[0], views.ages_s[0] = [[7, 0], [0, 0], [8, 7]], [[30, 0], [0, 0], [5, 20]]
    steps = np.zeros(3, examples_migration._STEP_1)
    steps["kind"], steps["item"] = 3, [7, 8, 9]
    columns = {name: raw.tobytes() for name, raw in flatten(views, "views").items()}
    old = {"format": 1, "clock": 0, "idle": False, "history": 2, "item_names": {}}
    raw = msgspec.msgpack.encode(old | {"columns": columns | {"steps": steps.tobytes()}})
    examples = wire.decode_examples(raw, 2, "examples").examples
    assert exposure_in(examples.steps).tolist() == [(2, 20, 30), (1, 5, -1), (0, -1, -1)]
    assert not examples.malformed().any()


def test_new_deltas_build_on_old_records_in_one_changelog(old):
    log = list(values_in(old).items())
    partition = Partition(old, small_settings(**SETTINGS))
    for now_ms in range(STOP_MS, STOP_MS + 3000, 1000):
        apply(partition, now_ms, now_ms + 1000)
        records, local = deltas.encode(old)
        old.commit(local)
        log += records.items()
    assert all(b":user:" in key for key, _ in log[len(USERS) + 1 :] if b"user:" in key)
    with closing(Store(Path("empty"))) as store:
        deltas.copy(store, migration.upgraded(log, "the changelog"), {})
        assert deltas.fold(store) == 0
        assert values_in(store) == values_in(old)


def test_an_old_record_always_converts_to_the_same_bytes(old):
    """Or the deltas that deployments have written since would no longer fit it."""
    converted = dict(migration.upgraded(values_in(old).items(), "the changelog"))
    assert xxh3_64_hexdigest(converted[b"user:user-0"]) == "3090ea4fbf7c9faf"


def test_a_later_format_is_refused_in_a_folder_and_in_a_changelog(old):
    old.write({FORMAT_KEY: b"3"})
    with pytest.raises(FreshrankError, match=r"store in old has users' state in format 3"):
        Partition(old, small_settings())
    with pytest.raises(FreshrankError, match=r"the changelog has users' state in format 3"):
        list(migration.upgraded([(b"user:a", np.int64(-3).tobytes())], "the changelog"))
