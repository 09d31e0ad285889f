"""A seeded chaos run: simulated events flow while processes, brokers and topics are struck."""

import json
import random
import re
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from freshrank.config import Duration, load_settings
from freshrank.core.joining.merge import in_order
from freshrank.core.joining.partition import Partition
from freshrank.core.training.progress import Learned
from freshrank.kernels.columns import Ragged
from freshrank.messages import Action, Feedback, Impression
from freshrank.schema.event_batches import to_events
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, NEVER
from freshrank.schema.keys import keys_of
from freshrank.state.store import Store
from freshrank.state.users.cache import USER_PREFIX
from freshrank.state.users.record import MAX_SEQUENCE
from freshrank.state.users.sequences import serving_features
from freshrank.streams.topics.control import read_control
from freshrank.streams.topics.layout import ensure_topics
from tests.changelog import restored
from tests.foreign import delete
from tests.simulated_log import simulated_log, totals

ROLES = {"w1": "worker", "w2": "worker", "w3": "worker", "t1": "trainer", "t2": "trainer"}
INPUTS = ("impressions", "clicks", "dislikes", "actions")
KINDS = {"like": {}}
# Each kind of fault: how often it comes, and what it can strike.
FAULTS = {
    "kill": (4, (*ROLES,)),
    "freeze": (3, (*ROLES,)),
    "wipe": (3, ("w1", "w2", "w3", "trainer")),  # "trainer" is whichever leads
    "leader": (2, (*INPUTS, "examples", "models", "changelog", "control")),  # kill -9 of its broker
    "recreate": (1, INPUTS),
    "cluster": (0.5, ("",)),  # all brokers die at once
}
_FEEDBACK_DELAY_MS = 700
_EVENTS_PER_BURST = 200
_STILL_S = 45
_KILLED = "-- killed --\n"

# Every process writes under transactional ids of its own, so that none can fence another.
WITHOUT_FENCING = """
import os
from freshrank.cli import main
from freshrank.streams.kafka.transactions import TransactionalProducer
create = TransactionalProducer.__init__
own = lambda id: f"{id}-{os.getpid()}"
TransactionalProducer.__init__ = lambda self, s, id, *rest: create(self, s, own(id), *rest)
main()
"""


class Fault(NamedTuple):
    kind: str
    victim: str


class Outcome(NamedTuple):
    events: int
    resent: int
    users: int
    status: object


def roles_for(trainers):
    """With one standby beside those that share the work."""
    return ROLES | {f"t{number}": "trainer" for number in range(1, trainers + 2)}


def random_faults(count, seed, trainers=1):
    rng = random.Random(seed)
    kinds = rng.choices(list(FAULTS), [weight for weight, _ in FAULTS.values()], k=count)
    victims = {kind: own for kind, (_, own) in FAULTS.items()}
    victims["kill"] = victims["freeze"] = (*roles_for(trainers),)
    return [Fault(kind, rng.choice(victims[kind])) for kind in kinds]


def run(deployment, cluster, rows, faults, *, seed=0, calm_s=3.0, **options):
    """Raises AssertionError unless all was learned exactly once, and every history is right."""
    log = simulated_log(rows, seed, users=rows // 40, items=2000)
    events = _events(log)
    sent = _with_resends(events, seed)
    deployment.common["feedback"] = json.dumps(KINDS)
    for name, role in roles_for(deployment.common.get("trainers", 1)).items():
        deployment.start(name, role=role, **options)
    _wait_until_all_have_joined(deployment)

    struck, sender = [], threading.Lock()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(_send, deployment.client, sender, sent, struck, len(faults), calm_s)
        try:
            for fault in faults:
                time.sleep(calm_s)
                _strike(deployment, cluster, sender, fault, options)
                deployment.check_alive()
                struck.append(fault)
                print(f"{len(struck)} of {len(faults)}:", *fault, file=sys.stderr)
        finally:
            struck += faults  # let the sender finish
        sending.result()

    undos = [one.undo for kind, one in events if kind == ACTION]
    everything = Learned(*totals(log), {"like": undos.count(False)}, undos.count(True))
    status = _final_status(deployment, everything)
    counts = _accounted(status), status.open_impressions, status.skipped.get("inconsistent", 0)
    assert counts == (everything, 0, 0), f"the counts are wrong: {status}"
    overtaken = status.skipped.get("undone", 0)
    assert Counter(status.skipped) == Counter(
        duplicate=len(sent) - len(events), undone=overtaken, nothing_to_undo=overtaken
    )
    users = log["user"].unique().to_list()
    found, expected = in_changelog(deployment, users), undisturbed(deployment, events, users)
    assert np.array_equal(found.history, expected.history)
    assert np.array_equal(found.ages_s, expected.ages_s)
    return Outcome(len(events), len(sent) - len(events), len(users), status)


def _events(log):
    """Every fifth row is liked. Some likes and dislikes are undone, in the window or after it."""
    events = []
    for row, (user, item, ts, click, dislike, _) in enumerate(log.iter_rows()):
        events.append((IMPRESSION, Impression(user, [item], ts=ts, id=row)))
        feedback = Feedback(user, item, ts + _FEEDBACK_DELAY_MS, id=row, impression=row)
        events += [(kind, feedback) for kind, did in ((CLICK, click), (DISLIKE, dislike)) if did]
        like = Action("like", user, item, ts=ts + 900, id=row, impression=row)
        undo = replace(like, undo=True, id=f"undo-{row}", ts=ts + (1500 if row % 2 else 8000))
        if row % 5 == 0:
            events += [(ACTION, like), (ACTION, undo)] if row % 3 == 0 else [(ACTION, like)]
        elif dislike and row % 2:
            events.append((ACTION, replace(undo, type="dislike")))
    return sorted(events, key=lambda event: event[1].ts)


def _with_resends(events, seed):
    """A tenth of the events come again a little later."""
    rng = random.Random(seed)
    again = [(at + rng.uniform(0, 500), one) for at, one in enumerate(events) if rng.random() < 0.1]
    return [one for _, one in sorted([*enumerate(events), *again], key=lambda pair: pair[0])]


def _send(client, sender, events, struck, faults, calm_s):
    """Spread the events over the faults, so that each of them strikes moving traffic."""
    share = len(events) / (faults + 1)
    for start in range(0, len(events), _EVENTS_PER_BURST):
        with sender:
            for kind, one in events[start : start + _EVENTS_PER_BURST]:
                if kind == IMPRESSION:
                    client.impression(one.user, one.items, ts=one.ts, id=one.id)
                elif kind == ACTION:
                    client.action(**asdict(one))
                else:
                    react = client.click if kind == CLICK else client.dislike
                    react(one.user, one.item, ts=one.ts, id=one.id, impression=one.impression)
            client.flush()
        if len(struck) <= faults:
            ahead = start / share - len(struck)
            time.sleep(2 * calm_s * _EVENTS_PER_BURST / share * max(2 * ahead, 0) ** 2)


def _strike(deployment, cluster, sender, fault, options):
    session_s = Duration.parse(deployment.common["session_timeout"]).seconds
    if fault.kind == "freeze":
        process = deployment.processes[fault.victim]
        process.send_signal(signal.SIGSTOP)
        # A follower counts as lost only after three.
        is_sharing = deployment.common.get("trainers", 1) > 1 and fault.victim.startswith("t")
        time.sleep((4 if is_sharing else 2) * session_s)
        process.send_signal(signal.SIGCONT)
    elif fault.kind in ("kill", "wipe"):
        name = _leading_trainer(deployment) if fault.victim == "trainer" else fault.victim
        deployment.kill(name)
        if fault.kind == "wipe" and (deployment.folder / name).exists():  # unless just wiped
            shutil.rmtree(deployment.folder / name)
        with (deployment.folder / f"{name}.log").open("a") as log:
            log.write(_KILLED)
        deployment.start(name, role=ROLES.get(name, "trainer"), **options)
    else:
        # A process that meets such trouble at its start exits, and nothing here would restart it.
        _wait_until_all_have_joined(deployment)
        if fault.kind == "recreate":
            with sender:
                _recreate(deployment, getattr(deployment.topics, fault.victim))
            return
        if fault.kind == "cluster":
            cluster.stop()
        else:
            topic = getattr(deployment.topics, fault.victim)
            cluster.leader(topic).kill()
            cluster.leader(topic)
            time.sleep(session_s)  # of work on two brokers
        cluster.start()
        cluster.wait_until_in_sync()


def _leading_trainer(deployment):
    """The one that wrote the newest checkpoint."""
    report = deployment.wait_for(lambda: read_control(deployment.settings).trainer)
    return Path(report.checkpoints[-1].url).parents[1].name


def _recreate(deployment, topic):
    """Once it has been read, since nobody could count what is deleted unread."""
    deployment.wait_for(lambda: not deployment.status().lag)
    delete(deployment.settings, topic)
    ensure_topics(deployment.settings)


def _wait_until_all_have_joined(deployment):
    def has_joined(name):
        return re.search("ready|standing by", deployment.log(name).rpartition(_KILLED)[2])

    deployment.wait_for(lambda: all(map(has_joined, deployment.processes)))


def _accounted(status):
    """A fault can hold a dislike up until its undo has come, and then both are skipped."""
    learned, overtaken = status.learned, status.skipped.get("undone", 0)
    return replace(learned, dislikes=learned.dislikes + overtaken, undos=learned.undos + overtaken)


def _final_status(deployment, expected):
    """Once all is learned, or something has gone wrong that no waiting would mend."""
    last, since = None, time.monotonic()

    def final():
        nonlocal last, since
        status = deployment.status()
        is_busy = (
            status.lag or not status.live_trainer or status.live_partitions < status.partitions
        )
        if is_busy or last != (_accounted(status), status.open_impressions):
            last, since = (_accounted(status), status.open_impressions), time.monotonic()
        is_done = not status.lag and last == (expected, 0)
        is_wrong = status.learned.events > expected.events or status.skipped.get("inconsistent")
        return (is_done or is_wrong or time.monotonic() - since > _STILL_S) and status

    return deployment.wait_for(final)


def in_changelog(deployment, users):
    latest = restored(deployment.settings, deployment.topics.changelog)
    records = Ragged.from_words([latest[USER_PREFIX + user.encode()] for user in users])
    return serving_features(records, keys_of(users), MAX_SEQUENCE).views


def undisturbed(deployment, events, users):
    """The same events, once each, through the core alone."""
    store = Store(deployment.folder / "undisturbed")
    settings = load_settings(window=deployment.common["window"], feedback=KINDS)
    partition, sources = Partition(store, settings), []
    for kind in CLICK, DISLIKE, IMPRESSION, ACTION:
        own = [one for its_kind, one in events if its_kind == kind]
        received = [one.ts for one in own]
        sources.append(to_events(kind, own, range(len(own)), received, settings.heads))
    for source in sources:
        source.rows["at"] = source.rows["ts"]
    partition.apply(in_order(sources), events[-1][1].ts, quiet_ms=NEVER)
    records = Ragged.from_words(store.get_many([USER_PREFIX + user.encode() for user in users]))
    store.close()
    return serving_features(records, keys_of(users), MAX_SEQUENCE).views
