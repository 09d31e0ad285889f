"""All that freshrank changes in kafka-python. Importing this applies it.

tests/streams/test_patches.py tries each patch.
"""

import random
from typing import Any

from kafka.cluster import ClusterMetadata
from kafka.consumer.fetcher import Fetcher
from kafka.errors import KafkaError


def _contains_abort_marker(_: object, batch: Any) -> bool:
    """The cleaner can leave a control batch with no record, at which kafka-python would stop."""
    record = next(batch, None) if batch.is_control_batch else None
    return record is not None and bool(record.abort)


_ask_broker = ClusterMetadata._do_refresh_metadata


async def _refresh_metadata(cluster: ClusterMetadata, node_id: int | str | None) -> None:
    """When a known broker does not answer, go back to the bootstrap addresses."""
    try:
        await _ask_broker(cluster, node_id)
    except KafkaError:
        if node_id is not None:
            raise
        await _ask_broker(cluster, random.choice(cluster.bootstrap_brokers()).node_id)


Fetcher.PartitionRecords._contains_abort_marker = _contains_abort_marker
ClusterMetadata._do_refresh_metadata = _refresh_metadata
