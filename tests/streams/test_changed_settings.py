"""Settings that change under a running deployment, on the real broker. All events are simulated."""

import msgspec
import pytest

from freshrank.core.training.gate import Gate
from freshrank.errors import FreshrankError
from freshrank.schema.formats import CONTROL
from freshrank.streams.admin.commands import kept_versions, roll_back
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics import control
from freshrank.streams.topics.reports import now_ms
from tests.streams.test_recovery import assert_exact, told, with_terms


def last_told(report):
    return report.notices[-1].text


def item_stats(terms):
    latest = {one.key: one.value for one in read(terms.settings, terms.topics.item_stats)}
    return {key: msgspec.json.decode(value)["item"] for key, value in latest.items() if value}


@with_terms
async def test_a_new_ranker_is_published_once_it_has_learned_and_the_old_one_can_return(terms):
    await terms.learn(100)
    old, served = await terms.restart(drain=True), await terms.served()

    report = await terms.restart(drain=True, model="wide-deep")
    assert "Beginning anew: the ranker, because model was ftrl" in last_told(report)
    assert report.warm_up_left == old.tally.learned.impressions // 2 > 100
    assert (report.tally.learned, report.open_impressions) == (
        old.tally.learned,
        old.open_impressions,
    )
    await terms.learn(110)
    report = await terms.restart(drain=True, model="wide-deep")
    assert 0 < report.warm_up_left < old.tally.learned.impressions // 2
    assert (report.version, report.held, report.outdated) == (old.version, False, old.outdated)
    assert await terms.served() == served

    await terms.learn(200)
    new = await terms.until(lambda report: report.version > old.version)
    assert (new.warm_up_left, new.served["model"]) == (0, "wide-deep")
    assert new.outdated.below > old.version
    assert await terms.served() != served

    target = old.checkpoints[-1].version
    assert target not in {name.version for name in kept_versions(terms.settings)}
    with pytest.raises(FreshrankError, match="has another ranker"):
        roll_back(terms.settings, target)
    order = control.Rollback(CONTROL.version, "id", target, now_ms() + 60_000)
    record = Outgoing(terms.topics.control, control.ROLLBACK_KEY, msgspec.msgpack.encode(order), 0)
    await terms.write([record])
    assert "has another ranker" in (await terms.until(lambda r: r.last_rollback)).rollback_error

    for _ in range(3):  # so that the old checkpoint is kept for this reason alone
        await terms.learn(terms.fed_s + 10)
        await terms.restart(drain=True, model="wide-deep")
    report = await terms.restart(drain=True)
    assert "Brought back: the ranker" in last_told(report)
    assert report.outdated.below == report.version
    back = await terms.served()
    assert back["model.wide.values"] == served["model.wide.values"]
    assert_exact(await terms.learn())


@with_terms
async def test_a_slip_on_an_empty_disk_is_undone_from_the_models_topic(terms):
    await terms.learn(100)
    old, served = await terms.restart(drain=True), await terms.served()
    stats = item_stats(terms)
    report = await terms.restart(wipe=True, model="wide-deep", history=5, max_items=512)
    assert "Beginning anew: the item statistics" in told(report)
    assert (report.version, report.open_impressions) == (old.version, old.open_impressions)
    assert not item_stats(terms)

    report = await terms.restart()
    assert item_stats(terms) == stats != {}
    assert "Brought back: the ranker" in told(report)
    assert (report.version, report.warm_up_left) == (old.version + 1, 0)
    assert await terms.served() == served

    await terms.restart(drain=True, history=5)  # the examples still come with 20
    assert_exact(await terms.learn())


@with_terms
async def test_a_held_model_stays_held_through_a_new_rate_but_not_a_new_ranker(terms, monkeypatch):
    await terms.learn(100)
    good = await terms.restart(drain=True)
    with monkeypatch.context() as patch:
        patch.setattr(Gate, "judge", lambda gate, *_: setattr(gate, "holding", True))
        await terms.learn(130)
        await terms.stop(drain=True)
    monkeypatch.setattr(Gate, "judge", lambda *_: None)  # the last verdict stands
    report = await terms.restart(wide={"rows": terms.settings.wide.rows, "alpha": 0.02})
    assert (report.held, report.version) == (True, good.version)

    report = await terms.restart(model="wide-deep")
    assert (report.held, report.version) == (False, good.version)
    report = await terms.restart()
    assert (report.held, report.version) == (False, good.version + 1)
