"""What the released commit really stored, with its defaults, opened by today's code."""

import json
from contextlib import closing
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pytest

from freshrank.client import Client
from freshrank.config import load_settings
from freshrank.kernels.columns import flatten, unflatten
from freshrank.models.unirec.inputs import Histories
from freshrank.schema.features import Batch
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.control import read_control
from freshrank.streams.topics.intake import held_offsets
from freshrank.streams.topics.replica import Replica
from tests import released
from tests.deployment import Deployment
from tests.foreign import create, events_of, produce
from tests.simulated_log import as_event_log, simulated_log, totals
from tests.web.calls import call

USERS = [f"u{number}" for number in range(80)]
HISTORY = 20

# Run by the release: its model's outputs for the rows that its trainer learned last.
OUTPUTS = """
import numpy as np
from freshrank.columns import flatten
from freshrank.config import load_settings
from freshrank.core import checkpoint
from freshrank.core.trainer import Trainer
from freshrank.models.unirec.inputs import Histories
from freshrank.state.catalogue import Catalogue
from freshrank.streams.control import read_control

settings = load_settings()
trainer, name = Trainer(settings, Catalogue(1)), read_control(settings).trainer.checkpoints[-1]
checkpoint.restore(trainer, name.url, name.checksum)
batch, model = trainer.recent.shown.batch, trainer.knowledge
queries = model.unirec.queries(Histories.of(batch.views))
np.savez(sys.argv[1], scores=model.model.predict(batch), queries=queries, **flatten(batch, "in"))
"""


class Untouched(Deployment):
    """With the defaults, and with no topic made before the release makes it."""

    def __init__(self, address, prefix, folder):
        self.folder, self.processes = folder, {}
        self.settings = load_settings(kafka=address, prefix=prefix)
        self.topics = Topics.under(prefix)
        self.common = {"kafka": address, "prefix": prefix, "http_port": 0}

    @cached_property
    def client(self):
        return Client(self.settings)


@pytest.fixture(scope="module")
def release():
    return released.check_out()


def users_at(url):
    """Each user's sequences and blocks, with times in place of ages."""
    states = [call(url, f"/users/{user}").json for user in USERS]
    for state in states:
        for name in "clicks", "dislikes", "unclicks":
            state[name] = [
                (round(state["as_of"] - 1000 * entry["age_s"]), entry["item"])
                for entry in state[name]
            ]
    return states


def check_same_users(now, then):
    """An answer now shows a user as of the present, by which more windows may have closed."""
    for new, old in zip(now, then, strict=True):
        assert new | {"unclicks": None} == old | {"unclicks": None}
        closed_since = [one for one in new["unclicks"] if one > max(old["unclicks"], default=())]
        assert new["unclicks"] == (closed_since + old["unclicks"])[:HISTORY]


def served_model(deployment):
    replica = Replica(load_settings())
    records = read(deployment.settings, deployment.topics.models)
    replica.read(SimpleNamespace(topic="models", value=one.value) for one in records)
    return replica.bundle


def test_a_deployment_stopped_with_windows_open_goes_on(release, broker, prefix, tmp_path):
    log = simulated_log(4000)
    events = as_event_log(log).sort("ts", maintain_order=True)
    learned, unread, later = events[:4500], events[4500:-300], events[-300:]
    with closing(Untouched(broker.address, prefix, tmp_path)) as deployment:

        def old(*arguments, **options):
            return released.run(release, *arguments, env=deployment.environment(), **options)

        def send_and_join(part):
            part.write_ndjson("events.jsonl")
            old("send", "events.jsonl")
            deployment.wait_for(lambda: not deployment.status().lag)

        deployment.start(program=released.program(release))
        deployment.wait_for(lambda: "Trainer ready" in deployment.log())
        send_and_join(learned)
        deployment.wait_for(lambda: deployment.status().learned.clicks > 900)
        old("pause")  # so that examples stay unread, and the model stays as it is
        send_and_join(unread)
        users = users_at(deployment.url())
        assert deployment.stop() == 0
        before = json.loads(old("status", "--json"))
        assert before["open_impressions"] and sum(user["blocked_items"] for user in users) > 100
        old("outputs.npz", code=OUTPUTS)

        (tmp_path / "main.log").unlink()
        deployment.start()
        deployment.wait_for(lambda: deployment.status().model_version > before["model_version"])
        deployment.wait_for(lambda: call(deployment.url(), "/health/ready").status == 200)
        after = json.loads(deployment.command("status", "--json").stdout)
        assert before["learned"].items() <= after["learned"].items()
        assert all(after[name] == before[name] for name in ("users", "open_impressions", "paused"))
        check_same_users(users_at(deployment.url()), users)

        outputs, bundle = np.load("outputs.npz"), served_model(deployment)
        blank = Batch.blank(outputs["scores"].shape[1], HISTORY)
        batch = unflatten(flatten(blank, "in") | dict(outputs), "in", blank)  # first showings
        scores = bundle.model.predict(batch)
        assert outputs["scores"][0].std() > 0.1
        found = [scores.p_click, scores.p_dislike, scores.score]
        np.testing.assert_allclose(found, outputs["scores"], atol=1e-5)
        queries = bundle.unirec.queries(Histories.of(batch.views))
        np.testing.assert_allclose(queries, outputs["queries"], atol=1e-4)

        assert deployment.command("resume").returncode == 0
        later.write_ndjson("events.jsonl")
        assert deployment.command("send", "events.jsonl").returncode == 0
        status = deployment.wait_until_learned(*totals(log))
        assert not any(status.skipped.values()) and not status.dead_letters

        # With no disk at all, from a changelog that now holds both formats.
        users = users_at(deployment.url())
        assert deployment.stop() == 0
        deployment.start("empty")
        deployment.wait_for(lambda: call(deployment.url("empty"), "/health/ready").status == 200)
        assert users_at(deployment.url("empty")) == users
        deployment.wait_until_learned(*totals(log))


def test_a_deployment_that_had_switched_to_its_router_loses_and_repeats_nothing(
    release, broker, prefix, tmp_path
):
    """No event has an id or a key. Some are applied, some copied, and some not yet read."""
    log, theirs = simulated_log(4000), f"{prefix}.taps"
    with closing(Untouched(broker.address, prefix, tmp_path)) as deployment:
        topics, address = deployment.topics, deployment.settings.kafka
        create(deployment.settings, {theirs: 5})
        deployment.common |= {"sources__clicks__topic": theirs, "partitions": 3, "model": "ftrl"}
        deployment.common |= {"learned_retrieval": False, "session_timeout": "4s", "window": "1s"}
        events = [
            (theirs if section == "clicks" else getattr(topics, section), None, event)
            for section, event in events_of(log)
        ]

        def send_and_copy(part):
            produce(address, part, **{"sticky.partitioning.linger.ms": 0})
            ends = held_offsets(deployment.settings, [theirs, topics.impressions, topics.dislikes])

            def is_copied():
                progress = read_control(deployment.settings).progress()
                return all(progress.get(tp, 0) >= held.stop for tp, held in ends.items())

            deployment.wait_for(is_copied)

        deployment.start(program=released.program(release), role="worker")
        deployment.wait_for(lambda: "Worker ready" in deployment.log())
        send_and_copy([*events[:1500], (topics.dislikes, None, b"before")])
        deployment.wait_for(lambda: not deployment.status().lag)
        send_and_copy(events[1500:3000])
        deployment.kill()
        assert deployment.status().rekeyed and deployment.status().lag
        produce(address, [*events[3000:], (topics.dislikes, None, b"after")])

        deployment.start()
        status = deployment.wait_until_learned(*totals(log))
        assert (status.users, status.dead_letters, any(status.skipped.values())) == (80, 2, False)
        unread_clicks = sum(topic == theirs for topic, *_ in events[3000:])
        assert status.copied["mapped"] == unread_clicks
        assert 0 < status.copied["misplaced"] < len(events) - 3000 - unread_clicks
