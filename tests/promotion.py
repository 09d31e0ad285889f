"""A change of model under simulated traffic: `wide-deep` serves while `dfn` shadows, takes half of
the users, and is promoted. Every restart is a kill -9."""

import asyncio
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np

from freshrank.messages import Feedback, Impression, Ranking
from freshrank.schema.assignment import BUCKETS
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.control import read_control
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.topics.trainer_report import TrainerReport
from freshrank.streams.topics.versions import ModelChunk
from tests import chaos
from tests.simulated_log import simulated_log, totals

PARTS = 9  # of the traffic
_ITEMS = 80  # so few that all are candidates, and a list's order is the ranker's alone
_BURST = 100


class Outcome(NamedTuple):
    events: int
    users: int
    impressions: dict[str, int]  # by arm
    lists: dict[str, int]  # by arm
    versions: int
    warm_up: int
    learned_when_first_served: int


class _Traffic:
    """Sends a simulated log part by part, as happening now."""

    def __init__(self, client, rows, per_s):
        self.log = simulated_log(rows, users=rows // 20, items=_ITEMS)
        self.events = []
        self._client, self._per_s = client, per_s
        self._parts = self.log.with_row_index().iter_slices(rows // PARTS)

    def send(self):
        client = self._client
        for burst in next(self._parts).iter_slices(_BURST):
            for row, user, item, _, click, dislike, _ in burst.iter_rows():
                ts = now_ms()
                client.impression(user, [item], ts=ts, id=row)
                self.events.append((IMPRESSION, Impression(user, [item], ts=ts, id=row)))
                for kind in np.compress([click, dislike], [CLICK, DISLIKE]):
                    react = client.click if kind == CLICK else client.dislike
                    react(user, item, ts=ts + 1, impression=row)
                    self.events.append((kind, Feedback(user, item, ts + 1, impression=row)))
            client.flush()
            time.sleep(_BURST / self._per_s)


def run(deployment, rows, per_s=2000, *, to_the_top=False):
    """Raises AssertionError unless counts, histories, lists and users' arms are all right.

    With `to_the_top`, the promoted arm's settings move to the top level at the end.
    """
    rows -= rows % PARTS
    traffic, warm_up = _Traffic(deployment.client, rows, per_s), 5 * rows // (2 * PARTS)
    deployment.common |= {"model": "wide-deep", "window": "2s", "settle": "1s", "explore_share": 0}
    deployment.common["checkpoint_interval"] = "5s"
    deployment.start("worker", role="worker")
    deployment.start("trainer", role="trainer")
    deployment.wait_for(lambda: "Trainer ready" in deployment.log("trainer"))

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(asyncio.run, _reports_of_versions(deployment, done))
        try:
            _change_model(deployment, traffic, warm_up, to_the_top)
            status = deployment.wait_until_learned(*totals(traffic.log))
            deployment.stop_cleanly("worker", "trainer")
        finally:
            done.set()
    reports = watching.result()

    assert not any(status.skipped.values()), status.skipped
    splits = _check_splits(reports, to_the_top)
    impressions = _check_counts(deployment, traffic, splits)
    lists = _check_lists(deployment, traffic, reports)
    first = next(one for one in reports.values() if "b" in one.assignment.serving)
    assert first.roster.ranker("b").learned >= warm_up
    users = traffic.log["user"].unique().to_list()
    found = chaos.in_changelog(deployment, users)
    assert np.array_equal(
        found.history, chaos.undisturbed(deployment, traffic.events, users).history
    )
    learned = first.roster.ranker("b").learned
    return Outcome(
        len(traffic.events), len(users), impressions, lists, len(reports), warm_up, learned
    )


def _change_model(deployment, traffic, warm_up, to_the_top):
    def report_with(condition):
        def found():
            report = read_control(deployment.settings).trainer
            return report and condition(report) and report

        return deployment.wait_for(found)

    def restart(*roles, **settings):
        for role in roles:
            deployment.kill(role)
        traffic.send()
        for role in roles:
            deployment.start(role, role=role, **settings)

    def arms(share):
        return json.dumps({"b": {"model": "dfn", "share": share, "warm_up": warm_up}})

    traffic.send()
    report_with(lambda now: now.checkpoints[-1].impressions >= traffic.log.height // PARTS)
    restart("trainer", arms=arms(0))
    report_with(lambda now: now.roster.arms and now.roster.ranker("b").learned)
    refused = deployment.command("promote", "b")
    assert "warming up" in refused.stderr, refused

    restart("trainer", arms=arms(0.5))
    report_with(lambda now: now.roster.arms["b"].share)
    traffic.send()
    report_with(lambda now: now.assignment.serving)
    traffic.send()

    promoted = deployment.command("promote", "b")
    assert "Users: b 100%" in promoted.stdout, promoted
    traffic.send()
    killed_at = now_ms()
    restart("trainer", "worker", arms=arms(0.5))
    report_with(lambda now: now.written_ms > killed_at and now.roster.state("b") == "promoted")
    deployment.wait_for(lambda: deployment.log("trainer").count("Trainer ready") == 4)

    if to_the_top:
        restart("trainer", model="dfn")
        assert not report_with(lambda now: not now.roster.arms).warm_up_left
        assert "Beginning anew" not in deployment.log("trainer")
    else:
        traffic.send()
    traffic.send()


async def _reports_of_versions(deployment, done):
    """By number. `models` is trimmed at each start, so it has to be followed."""
    reports, topic = {}, deployment.topics.models
    async with TopicReader(deployment.settings, topic) as reader:
        while (records := await reader.poll(0.5)) or not done.is_set():
            for record in records:
                chunk = msgspec.msgpack.decode(record.value, type=ModelChunk)
                if chunk.report:
                    reports[chunk.version] = TrainerReport.decode(chunk.report, topic)
                    assert reports[chunk.version].assignment == chunk.lineup.assignment
                elif chunk.interim and chunk.base in reports:  # it has the split of the last
                    reports[chunk.version] = reports[chunk.base]
    return reports


def _check_splits(reports, to_the_top):
    """Users moved as they were told to, and never back and forth."""
    splits = [report.assignment for report in reports.values()]
    distinct = [next(same) for _, same in groupby(splits, lambda one: one.owners().tolist())]
    assert [Counter(one.owners()) for one in distinct] == [
        {"control": BUCKETS},
        {"control": BUCKETS // 2, "b": BUCKETS // 2},
        {"b": BUCKETS},
        *[{"control": BUCKETS}] * to_the_top,
    ]
    return distinct


def _check_counts(deployment, traffic, splits):
    """Each event counts once, for the arm that had its user when the impression was shown."""
    arm_of_row, expected = {}, Counter()
    for kind, event in traffic.events:
        if kind == IMPRESSION:
            split = [one for one in splits if one.since_ms <= event.ts][-1]
            arm_of_row[event.id] = split.arm_of(event.user)
        expected[arm_of_row[event.id if kind == IMPRESSION else event.impression], kind] += 1
    found = Counter()
    for arm, own in read_control(deployment.settings).trainer.tally.experiments.totals.items():
        found[arm, IMPRESSION] = own.impressions
        found[arm, CLICK], found[arm, DISLIKE] = own.feedback["click"], own.feedback["dislike"]
    assert found == expected, (found, expected)
    return {arm: expected[arm, IMPRESSION] for arm in ("control", "b")}


def _check_lists(deployment, traffic, reports):
    records = read(deployment.settings, deployment.topics.scores)
    lists = [msgspec.json.decode(one.value, type=Ranking) for one in records if one.value]
    began = min(number for number, report in reports.items() if report.roster.arms)
    rates = dict(traffic.log.select("item", "click").group_by("item").mean().iter_rows())
    tops = {}
    for one in lists:
        if one.model_version >= began:
            arm = reports[one.model_version].assignment.arm_of(one.user)
            assert (one.arm or "control") == arm, one
            top = np.mean([rates[entry.item] for entry in one.items[:5]])
            tops.setdefault((arm, one.model_version), []).append(top)
    # A model that knows nothing puts items of the usual click rate first.
    for version, own in tops.items():
        assert np.mean(own) > traffic.log["click"].mean() + 0.1, f"{version} is untrained"

    latest = {one.user: {entry.item for entry in one.items} for one in lists}
    assert len(latest) == traffic.log["user"].n_unique()
    for kind, event in traffic.events:
        assert kind != DISLIKE or event.item not in latest[event.user], event
    counts = Counter(one.arm or "control" for one in lists)
    assert counts["b"], counts
    return dict(counts)
