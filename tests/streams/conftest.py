import pytest

from freshrank.streams.kafka.admin import admin_client
from tests.driver import small_settings
from tests.rig import PARTITIONS, TOP_K, Rig


@pytest.fixture
def make_rig(broker, prefix, tmp_path):
    rigs = []

    def make(scores_partitions=PARTITIONS, **given):
        quick = {"settle": "100ms", "commit_interval": "200ms", "session_timeout": "60s"}
        own = {"kafka": broker.address, "prefix": prefix, "partitions": PARTITIONS, "top_k": TOP_K}
        settings = small_settings(model="ftrl", learned_retrieval=False, **quick | own | given)
        with admin_client(settings) as admin:
            shape = {"num_partitions": scores_partitions, "replication_factor": 1}
            admin.create_topics({f"{prefix}-scores": shape})
        rigs.append(Rig(settings, tmp_path))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()
