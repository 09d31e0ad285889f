from contextlib import closing

import pytest

from tests import chaos
from tests.chaos import Fault
from tests.cluster import Cluster
from tests.deployment import Deployment


def test_every_event_counts_once_through_every_kind_of_fault(kafka_tools, tmp_path):
    faults = [
        Fault("freeze", "w1"),
        Fault("wipe", "trainer"),
        Fault("leader", "examples"),
        Fault("wipe", "w2"),
        Fault("recreate", "clicks"),
        Fault("kill", "t1"),
        Fault("cluster", ""),
        Fault("freeze", "t2"),
        Fault("recreate", "actions"),
        Fault("kill", "w3"),
    ]
    with (
        Cluster(tmp_path / "kafka") as cluster,
        closing(Deployment(cluster.address, "", tmp_path)) as deployment,
    ):
        deployment.common["window"] = "5s"
        outcome = chaos.run(deployment, cluster, 20_000, faults, calm_s=2)
    assert outcome.resent > 2000
    told = " ".join(notice.text for notice in outcome.status.notices)
    assert "come back from version" in told
    assert "clicks was re-created" in told


def test_the_same_checks_fail_without_fencing(deployment):
    deployment.common["window"] = "5s"
    # A woken worker may hear of the rebalance before it commits, so give it several chances.
    faults = [Fault("freeze", worker) for worker in ("w1", "w2", "w3", "w1", "w2")]
    with pytest.raises(AssertionError, match="the counts are wrong"):
        chaos.run(deployment, None, 10_000, faults, calm_s=2, program=("-c", chaos.WITHOUT_FENCING))
