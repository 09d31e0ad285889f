"""What any release has stored must open, whole, in this one."""

from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from freshrank.config import load_settings
from freshrank.core.serving.scorer import Scorer
from freshrank.core.training import checkpoint
from freshrank.core.training.progress import Learned
from freshrank.core.training.trainer import Trainer
from freshrank.embedded.shell import Embedded
from freshrank.messages import Ranking
from freshrank.schema.formats import USERS
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.store import Store
from freshrank.streams.topics import wire
from freshrank.streams.topics.control import Control
from freshrank.streams.topics.replica import Replica
from freshrank.streams.worker.inputs import CommittedOffsets
from tests.formats.sample import SAMPLES, load


@pytest.fixture(params=sorted(SAMPLES.glob("format-*")), ids=lambda path: path.name[:8])
def sample(request):
    return load(request.param)


@pytest.fixture
def engine(sample, tmp_path):
    store = Store(tmp_path / "users")
    store.uncommitted.update(sample.topics["changelog"])
    store.commit()
    store.close()
    with Embedded(load_settings(**sample.settings), tmp_path / "users") as opened:
        yield opened


def control_of(sample):
    control = Control()
    for key, value in sample.topics["control"]:
        control.note("control", key, value)
    return control


def assert_same_list(found, sample):
    then = msgspec.json.decode(sample.ranking, type=Ranking)
    assert len(then.items) > 10
    assert (found.as_of, found.model_version) == (then.as_of, then.model_version)
    scores = {one.item: one.score for one in then.items}
    assert {one.item: one.score for one in found.items} == pytest.approx(scores, abs=1e-5)


def test_the_users_and_the_checkpoint_give_the_list_that_was_published(sample, engine):
    Path("checkpoint").write_bytes(sample.checkpoint)
    report = control_of(sample).trainer
    checkpoint.restore(engine.trainer, "checkpoint", report.checkpoints[-1].checksum)
    assert engine.trainer.tally.learned == report.tally.learned
    assert_same_list(engine.rank(["u0"])[0], sample)


def test_the_users_and_the_models_topic_give_the_list_that_was_published(sample, engine):
    replica = Replica(engine.settings)
    records = [SimpleNamespace(topic="models", value=value) for _, value in sample.topics["models"]]
    replica.read(records)
    scorer = Scorer(engine.settings, replica.bundle, Catalogue(1))
    assert_same_list(scorer.rank(["u0"], engine.partition.present(["u0"]))[0], sample)


def test_the_examples_and_the_offsets_account_for_every_event(sample):
    settings = load_settings(**sample.settings)
    trainer = Trainer(settings, Catalogue(1))
    for _, value in sample.topics["examples"]:
        trainer.learn(wire.decode_examples(value, settings.history, "examples").examples)
    applied = USERS.decode(
        dict(sample.topics["changelog"])[b"inputs"], CommittedOffsets, "changelog"
    ).applied
    assert trainer.tally.learned == control_of(sample).trainer.tally.learned
    assert trainer.tally.learned == Learned(applied[2], applied[0], applied[1] - 1)
