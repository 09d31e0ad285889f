"""A large model under the broker's own produce quota."""

import asyncio
import subprocess
import time

import numpy as np
import pytest
from aiokafka import AIOKafkaProducer

from freshrank.config.models import WideOptions
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.kernels.tables import CHANGED
from freshrank.localkafka.jars import find_java, jar_folder
from freshrank.streams.kafka import transactions
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.transactions import TransactionalProducer
from freshrank.streams.topics.control import TRAINER_KEY, Control
from freshrank.streams.trainer import publisher
from freshrank.streams.trainer import role as trainer
from tests.trainer_sessions import TrainerSessions

TIMEOUT_S = 6


@pytest.fixture
def sessions(broker, prefix, tmp_path, monkeypatch):
    """Its model is 20 MB that do not compress."""
    create = Trainer.__init__

    def with_large_model(self, *given):
        create(self, *given)
        wide = self.bundle.model.tables()["wide"]
        wide.values[:] = np.random.default_rng(0).random(wide.values.shape)
        wide.dirty[:] = CHANGED

    monkeypatch.setattr(Trainer, "__init__", with_large_model)
    return TrainerSessions(broker.address, prefix, tmp_path, wide=WideOptions(rows=1 << 20))


def limit(broker, client_id, bytes_per_s):
    program = [find_java(), "-Xmx128m", "-cp", jar_folder() / "*", "kafka.admin.ConfigCommand"]
    change = ["--alter", "--add-config", f"producer_byte_rate={bytes_per_s}"]
    client = ["--entity-type", "clients", "--entity-name", client_id]
    subprocess.run([*program, "--bootstrap-server", broker.address, *change, *client], check=True)


def test_a_snapshot_gets_through_a_quota_that_one_transaction_would_not(
    sessions, broker, prefix, monkeypatch
):
    def limited(**options):
        return AIOKafkaProducer(**options | {"client_id": prefix})

    limit(broker, prefix, 900_000)
    monkeypatch.setattr(publisher, "_TRANSACTION_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(transactions, "AIOKafkaProducer", limited)

    async def scenario():
        async with sessions:
            started = time.monotonic()
            assert (await sessions.start()).version == 1
            assert time.monotonic() - started > TIMEOUT_S  # so the quota did bite
            return await sessions.served()

    assert sum(map(len, asyncio.run(scenario()).values())) > 20_000_000
    stalls = []
    for record in read(sessions.settings, sessions.topics.control):
        if record.key == TRAINER_KEY:
            (control := Control()).note("control", record.key, record.value)
            stalls.append("".join(control.trainer.stalls))
    assert "a quota or the link" in stalls[0]
    assert not stalls[-1]


def test_half_a_snapshot_is_never_loaded_and_a_hopeless_link_ends_in_a_message(
    sessions, monkeypatch
):
    commit, sent = TransactionalProducer.commit, []

    async def time_out_after_two(writer, records, consumed):
        sent.append(records)
        if len(sent) > 2:
            await asyncio.sleep(1.1)
            raise TimeoutError
        return await commit(writer, records, consumed)

    async def scenario():
        async with sessions:
            await sessions.start()
            before = await sessions.served()
            await sessions.learn(60)
            await sessions.stop(drain=True)
            learned, (held,) = await sessions.served(), sessions.held(sessions.topics.models, 1)
            assert learned != before
            with monkeypatch.context() as patch:
                patch.setattr(TransactionalProducer, "commit", time_out_after_two)
                patch.setattr(publisher, "_TRANSACTION_TIMEOUT_S", 1)
                patch.setattr(trainer, "RETRY_S", 0)
                with pytest.raises(FreshrankError, match="raise this login's produce quota"):
                    await sessions.start()
            assert sessions.held(sessions.topics.models, 1)[0].stop > held.stop
            assert await sessions.served() == learned
            await sessions.restart(wipe=True)
            assert await sessions.served() == learned

    asyncio.run(scenario())
