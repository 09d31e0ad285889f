"""Arms in the trainer's versions, on the real broker. All events are simulated."""

import uuid
from functools import partial

import msgspec

from freshrank.core.training.gate import Gate
from freshrank.kernels import tables
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics import control
from freshrank.streams.topics.replica import Replica
from freshrank.streams.topics.reports import PartitionReport, now_ms
from freshrank.streams.topics.versions import VersionReader
from freshrank.streams.trainer.role import changes_from
from tests.driver import small_settings
from tests.faulty_ranker import NAME, Faulty
from tests.streams.test_recovery import assert_exact, pause, told, with_sessions

B = {"wide": {"rows": 1 << 12}, "objective": {"click": 2}, "warm_up": 200}
HALF = {"b": B | {"share": 0.5}}


def with_arms(arms):
    return partial(with_sessions, arms=arms)


async def send(sessions, key, order):
    await sessions.write([Outgoing(sessions.topics.control, key, msgspec.msgpack.encode(order), 0)])


async def promote(sessions, arm):
    order = control.Promotion(CONTROL.version, uuid.uuid4().hex, arm, now_ms() + 60_000)
    await send(sessions, control.PROMOTION_KEY, order)
    return await sessions.until(lambda report: report.last_promotion == order.id)


def bytes_of(bundle, arm):
    served = {name: one for name, one in bundle.of_arm(arm).model.tables().items() if one.served}
    return {name: raw.tobytes() for name, raw in tables.snapshot(served).items()}


def trained(sessions, arm):
    return bytes_of(sessions.role._session._trainer.bundle, arm)


class Worker:
    """A replica that keeps running, and whose own settings know of no arm."""

    def __init__(self, sessions):
        self.replica = Replica(small_settings(model="ftrl", learned_retrieval=False))
        self._sessions, self._offset = sessions, 0

    async def bundle(self):
        records = await self._sessions.on_models()
        self.replica.read(one for one in records if one.offset >= self._offset)
        self._offset = records[-1].offset + 1
        return self.replica.bundle


@with_sessions
async def test_a_shadow_is_never_published_until_it_is_promoted_and_then_becomes_the_control(
    sessions,
):
    worker = Worker(sessions)
    await sessions.learn(60)
    await sessions.restart(drain=True, arms={"b": B})
    assert "warming up" in (await promote(sessions, "b")).promotion_error
    await sessions.learn(130)
    versions = list(VersionReader().read(await sessions.on_models()))
    assert len(versions) > 1
    assert not any("arms." in name for version in versions for name in version.rows)
    assert (await worker.bundle()).arms == {}

    report = await promote(sessions, "b")
    assert (report.promotion_error, (await worker.bundle()).assignment.promoted) == ("", "b")
    assert (await worker.bundle()).of_arm("b").settings.objective == {"click": 2}
    promoted = trained(sessions, "b")
    assert bytes_of(await worker.bundle(), "b") == promoted

    assert (await sessions.restart(arms={"b": B})).assignment == report.assignment
    assert bytes_of(await worker.bundle(), "b") == promoted
    report = await sessions.restart(wipe=True, arms={"b": B})
    assert (report.assignment.promoted, trained(sessions, "b")) == ("b", promoted)

    top_level = small_settings(model="ftrl", learned_retrieval=False, wide=B["wide"])
    assert list(changes_from(report, top_level)) == [
        "it gives the control an arm's ranker: wide.rows was 32768 and is now 4096",
        "the arms go from b 0% to none",
    ]
    moved = await sessions.restart(drain=True, wide=B["wide"])
    assert (moved.version, moved.warm_up_left) == (report.version + 1, 0)
    assert "Beginning anew" not in told(moved)
    assert ((await worker.bundle()).arms, bytes_of(await worker.bundle(), "control")) == (
        {},
        promoted,
    )
    assert_exact(await sessions.learn())


@with_arms(HALF)
async def test_a_held_ranker_keeps_its_last_good_weights_while_the_other_goes_on(
    sessions, monkeypatch
):
    def judge(gate, candidate, _):
        gate.holding = len(candidate.tables()["wide"].dirty) == bad_rows

    worker, bad_rows = Worker(sessions), None
    monkeypatch.setattr(Gate, "judge", judge)
    for held, other, rows in ("b", "control", 1 << 12), ("control", "b", 1 << 15):
        await sessions.learn(sessions.fed_s + 50)
        before = await sessions.restart(drain=True)
        good, bad_rows = bytes_of(await worker.bundle(), held), rows
        await sessions.learn(sessions.fed_s + 50)
        report = await sessions.restart(drain=True)
        assert (report.roster.state(held), report.assignment) == ("held", before.assignment)
        assert f"The gate holds arm {held}" in " ".join(report.stalls)
        assert "holds arm" in (await promote(sessions, held)).promotion_error
        for bundle in await worker.bundle(), (await sessions.replica()).bundle:
            assert bytes_of(bundle, held) == good != trained(sessions, held)
            assert bytes_of(bundle, other) == trained(sessions, other)

        bad_rows = None
        await promote(sessions, None)  # which is refused, and brings a version
        assert bytes_of(await worker.bundle(), held) == trained(sessions, held)


@with_arms(HALF)
async def test_a_rollback_under_a_promotion_returns_the_weights_and_not_the_users(sessions):
    await sessions.learn(60)
    target = await sessions.restart(drain=True)
    weights = trained(sessions, "b")["wide.values"]
    await sessions.learn(120)
    await pause(sessions, True)
    promoted = await promote(sessions, "b")
    order = control.Rollback(
        CONTROL.version, "id", target.checkpoints[-1].version, now_ms() + 60_000
    )
    await send(sessions, control.ROLLBACK_KEY, order)
    report = await sessions.until(lambda report: report.last_rollback)
    assert (report.rollback_error, report.assignment) == ("", promoted.assignment)
    assert bytes_of((await sessions.replica()).bundle, "b")["wide.values"] == weights
    undone = await promote(sessions, None)
    assert (undone.assignment.owners() == target.assignment.owners()).all()


@with_arms(HALF | {"own": {"model": NAME, "share": 0.2, "warm_up": 100}})
async def test_an_arm_that_raises_loses_its_users_and_returns_from_a_checkpoint(
    sessions, monkeypatch
):
    worker = Worker(sessions)
    await sessions.learn(80)
    await sessions.restart(drain=True)
    assert set((await sessions.replica()).bundle.arms) == {"b", "own"}
    assert set((await worker.bundle()).arms) == {"b"}  # it imports no class that it was not given
    good = trained(sessions, "own")

    with monkeypatch.context() as patch:
        patch.setattr(Faulty, "fault", "raises")
        report = await sessions.learn(160)
    assert (report.roster.state("own"), report.assignment.serving) == ("failed", ["b"])
    assert "out of order" in " ".join(report.stalls)

    report = await sessions.restart(drain=True)
    assert bytes_of(await worker.bundle(), "b") == trained(sessions, "b")
    assert (report.roster.state("own"), trained(sessions, "own")) == ("warming", good)
    report = await sessions.learn()
    assert report.assignment.serving == ["b", "own"]
    assert_exact(report)


@with_arms(HALF)
async def test_an_arm_that_a_worker_cannot_serve_loses_its_users_until_a_restart(sessions):
    async def report_from_worker(**faults):
        own = PartitionReport(CONTROL.version, now_ms(), {}, 0, {}, 0, 0, arm_faults=faults)
        key, raw = control.partition_key(0), msgspec.msgpack.encode(own)
        await sessions.write([Outgoing(sessions.topics.control, key, raw, 0)])

    await sessions.learn(30)
    await promote(sessions, "b")
    await report_from_worker(b="it lacks the code", gone="so does this")
    report = await sessions.until(lambda report: not report.assignment.serving)
    assert (set(report.assignment.owners()), report.roster.state("b")) == ({"control"}, "failed")
    assert "it lacks the code" in " ".join(report.stalls)
    assert "no longer promoted, because it has failed" in told(report)
    await report_from_worker()
    assert (await sessions.restart()).assignment.serving == ["b"]
