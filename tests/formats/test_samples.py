"""What any release has stored must open, whole, in this one."""

import asyncio
import copy
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from freshrank.config import load_settings
from freshrank.core.serving.scorer import Scorer
from freshrank.core.training import carry_over, checkpoint
from freshrank.core.training.carry_over import Stored
from freshrank.core.training.trainer import Trainer
from freshrank.embedded.shell import Embedded
from freshrank.kernels import tables
from freshrank.messages import Ranking
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION
from freshrank.schema.keys import keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.store import Store
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics import wire
from freshrank.streams.topics.control import Control
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.topics.replica import Replica
from freshrank.streams.trainer.rereading import last_version
from freshrank.streams.worker.inputs import CommittedOffsets
from tests.formats.sample import SAMPLES, load, restore_users


@pytest.fixture(
    params=sorted(SAMPLES.glob("format-*")), ids=lambda path: path.name.removesuffix(".msgpack.gz")
)
def sample(request):
    return load(request.param)


@pytest.fixture
def engine(sample, tmp_path):
    store = Store(tmp_path / "users")
    restore_users(store, sample)
    store.close()
    with Embedded(load_settings(**sample.settings), tmp_path / "users") as opened:
        yield opened


def control_of(sample):
    control = Control()
    for key, value in sample.topics["control"]:
        control.note("control", key, value)
    return control


def examples_of(sample, settings):
    for _, value in sample.topics["examples"]:
        yield wire.decode_examples(value, settings.history, "examples").examples


def changed_settings(sample):
    """With other rates, and one more kind of feedback."""
    wide = sample.settings["wide"] | {"alpha": 0.7, "beta": 3.0, "l2": 0.0}
    feedback = sample.settings.get("feedback", {}) | {"share": {}}
    return load_settings(**sample.settings | {"wide": wide, "feedback": feedback})


def assert_same_list(found, sample, engine):
    """Format 1 knew nothing of repeats. Their new features bring variance, which flattens a score,
    and in tables this small they share FTRL's weights with older features."""
    then = msgspec.json.decode(sample.ranking, type=Ranking)
    assert len(then.items) > 10
    assert (found.as_of, found.model_version) == (then.as_of, then.model_version)
    scores = {one.item: one.score for one in then.items}
    now = {one.item: one.score for one in found.items}
    if b"fingerprint" not in sample.checkpoint:
        assert now == pytest.approx(scores, abs=0.02)
        seen = engine.partition.serving_features(["u0"]).seen.values["item"]
        scores = {item: scores[item] for item in scores if keys_of([item])[0] not in seen}
        assert len(scores) >= 10
        now = {item: now[item] for item in scores}
    assert now == pytest.approx(scores, abs=1e-5)
    predicted = {one.item: one.predicted for one in found.items}
    for one in then.items:
        for kind, value in (one.predicted or {}).items():
            assert predicted[one.item][kind] == pytest.approx(value, rel=1e-3)


def test_the_users_and_the_checkpoint_give_the_list_of_that_time(sample, engine):
    Path("checkpoint").write_bytes(sample.checkpoint)
    report = control_of(sample).trainer
    checkpoint.restore(engine.trainer, "checkpoint", report.checkpoints[-1].checksum)
    assert engine.trainer.tally.learned == report.tally.learned
    assert_same_list(engine.rank(["u0"])[0], sample, engine)


def test_the_users_and_the_models_topic_give_the_list_of_that_time(sample, engine):
    replica = Replica(engine.settings)
    records = [SimpleNamespace(topic="models", value=value) for _, value in sample.topics["models"]]
    replica.read(records)
    scorer = Scorer(engine.settings, replica.bundle, Catalogue(1))
    assert_same_list(
        scorer.rank(["u0"], engine.partition.serving_features(["u0"]))[0], sample, engine
    )


def test_the_checkpoint_can_gain_arms(sample):
    Path("checkpoint").write_bytes(sample.checkpoint)
    stored = checkpoint.load("checkpoint", control_of(sample).trainer.checkpoints[-1].checksum)
    arms = {"b": {"wide": {"alpha": 0.7}, "share": 0.3}, "c": {"optimism": 0, "share": 0.3}}
    plain, trainer = (
        Trainer(load_settings(**sample.settings | {"arms": own}), Catalogue(1))
        for own in ({}, arms)
    )
    for one in plain, trainer:
        carry_over.restore(one, copy.deepcopy(stored))
        for examples in examples_of(sample, one.bundle.settings):
            one.learn(examples)
    trainer.decide_split(1)
    assert [*map(trainer.roster.state, arms)] == ["warming", "serving"]
    assert (trainer.tally.learned, trainer.tally.log_loss) == (
        plain.tally.learned,
        plain.tally.log_loss,
    )
    added = plain.tally.learned.impressions - stored.tally.learned.impressions
    assert trainer.roster.ranker("b").learned == added > 0


def test_a_trainer_with_other_rates_and_a_new_kind_can_roll_back_to_the_checkpoint(sample, engine):
    Path("checkpoint").write_bytes(sample.checkpoint)
    target = checkpoint.load("checkpoint", control_of(sample).trainer.checkpoints[-1].checksum)
    settings = changed_settings(sample)
    trainer = Trainer(settings, Catalogue(1))
    carry_over.restore(trainer, copy.deepcopy(target))
    for examples in examples_of(sample, settings):
        trainer.learn(examples)
    batch = trainer.recent.shown.batch
    carry_over.restore(engine.trainer, copy.deepcopy(target))
    then = engine.trainer.bundle.model.predict(batch).p_click
    assert trainer.bundle.model.predict(batch).p_click != pytest.approx(then, abs=0.01)

    carry_over.roll_back(trainer, target)
    counts = {name: t for name, t in engine.trainer.bundle.tables().items() if not t.trained}
    tables.load(counts, trainer.snapshot(), whole=True)  # which a rollback leaves as they are
    then = engine.trainer.bundle.model.predict(batch).p_click
    assert trainer.bundle.model.predict(batch).p_click == pytest.approx(then, abs=1e-5)


def test_a_trainer_comes_back_from_the_models_topic_alone(sample, engine, broker, prefix):
    settings = load_settings(kafka=broker.address, prefix=prefix, partitions=1)
    topic = ensure_topics(settings).topics.models
    with closing(Sender(settings)) as sender:
        for _, value in sample.topics["models"]:
            sender.send(topic, "", value)
    last = asyncio.run(last_version(settings, topic))
    tally = control_of(sample).trainer.tally
    trainer = Trainer(changed_settings(sample), Catalogue(1))
    carry_over.restore(trainer, Stored(last.fingerprint, tally, last.rows, last.number))
    scorer = Scorer(trainer.bundle.settings, trainer.bundle, Catalogue(1))
    assert_same_list(
        scorer.rank(["u0"], engine.partition.serving_features(["u0"]))[0], sample, engine
    )


def test_the_examples_and_the_offsets_account_for_every_event(sample, tmp_path):
    settings = load_settings(**sample.settings)
    trainer = Trainer(settings, Catalogue(1))
    for examples in examples_of(sample, settings):
        trainer.learn(examples)
    with closing(Store(tmp_path / "users")) as store:
        restore_users(store, sample)
        applied = CommittedOffsets.of(store, "changelog").applied
    learned = trainer.tally.learned
    assert learned == control_of(sample).trainer.tally.learned
    assert (learned.impressions, learned.clicks) == (applied[IMPRESSION], applied[CLICK])
    assert learned.dislikes == applied[DISLIKE] - 1  # the last is of an item never shown
    assert sum(learned.actions.values()) == applied.get(ACTION, 0)
