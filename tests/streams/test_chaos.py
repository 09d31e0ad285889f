from contextlib import closing

import pytest

from freshrank.broker import Broker, free_port
from tests import chaos
from tests.chaos import Fault
from tests.deployment import Deployment


def test_every_event_counts_once_through_every_kind_of_fault(kafka_tools, tmp_path):
    faults = [
        Fault("freeze", "w1"),
        Fault("kill", "t1"),
        Fault("wipe", "w2"),
        Fault("broker", ""),
        Fault("freeze", "t2"),
        Fault("kill", "w3"),
    ]
    with (
        Broker(tmp_path / "kafka", free_port()) as broker,
        closing(Deployment(broker.address, "", tmp_path)) as deployment,
    ):
        deployment.common["window"] = "5s"
        outcome = chaos.run(deployment, broker, 20_000, faults, calm_s=2)
    assert outcome.resent > 2000


def test_the_same_checks_fail_without_fencing(deployment, broker):
    deployment.common["window"] = "5s"
    # A woken worker may hear of the rebalance before it commits, so give it several chances.
    faults = [Fault("freeze", worker) for worker in ("w1", "w2", "w3", "w1", "w2")]
    with pytest.raises(AssertionError, match=r"closed twice|Learned\("):
        chaos.run(
            deployment, broker, 10_000, faults, calm_s=2, program=("-c", chaos.WITHOUT_FENCING)
        )
