"""All that freshrank changes in aiokafka, or reads of its internals. Importing this applies it.

aiokafka's version is pinned, and tests/streams/test_patches.py tries each patch.
"""

import asyncio
import copy
from functools import partial
from inspect import getmodule
from io import BytesIO
from typing import Any

import aiokafka.client
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, codec
from aiokafka.cluster import ClusterMetadata
from aiokafka.consumer.fetcher import Fetcher, PartitionRecords
from aiokafka.errors import BrokerResponseError, KafkaError, kafka_errors
from aiokafka.protocol import types
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from freshrank.streams.kafka.waiting import cancel, close_within

_BACKOFF_S = 0.1
_CLOSE_S = 1


class InvalidRecordError(BrokerResponseError):  # type: ignore[misc]
    """The broker's refusal of a record, which aiokafka knows only as `UnknownError`."""

    errno = 87
    message = "INVALID_RECORD"


def _contains_abort_marker(_: PartitionRecords, batch: Any) -> bool:
    """The cleaner can leave a control batch with no record, at which aiokafka would stop."""
    record = next(batch, None)
    return record is not None and ControlRecord.parse(record.key) == ABORT_MARKER


_ask_known_brokers = AIOKafkaClient._metadata_update


async def _update_metadata(client: AIOKafkaClient, cluster: ClusterMetadata, topics: Any) -> bool:
    """When no known broker answers, go back to the bootstrap addresses, as Java's client does."""
    if await _ask_known_brokers(client, cluster, topics):
        if any(cluster.partitions_for_topic(topic) is None for topic in topics or ()):
            await asyncio.sleep(_BACKOFF_S)  # a fetcher would ask again at once, and for ever
        return True
    await asyncio.sleep(_BACKOFF_S)
    if client._sync_task is None:  # it has been closed
        return False
    # `bootstrap` forgets every topic, which would make a group's leader give up its partitions.
    scout = copy.copy(client)
    scout.cluster = ClusterMetadata()
    try:
        await scout.bootstrap()
    except KafkaError:
        return False
    client.cluster._brokers = scout.cluster._brokers or client.cluster._brokers
    return bool(await _ask_known_brokers(client, cluster, topics))


async def _close_fetcher(fetcher: Fetcher) -> None:
    """aiokafka's own raises `CancelledError` if a fetch is waiting to be tried again, as after an
    expired login, and never returns if the assignment has just changed."""
    fetcher._closed = True
    await cancel(fetcher._fetch_task)
    for waiter in fetcher._fetch_waiters:
        fetcher._notify(waiter)
    await cancel(*fetcher._pending_tasks)


Fetcher.close = _close_fetcher
kafka_errors[InvalidRecordError.errno] = InvalidRecordError
PartitionRecords._contains_abort_marker = _contains_abort_marker
AIOKafkaClient._metadata_update = _update_metadata
# Asking about a deleted topic must not bring it back with the broker's default settings.
aiokafka.client.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)
# There is no option for the level, and aiokafka's own, 9, is many times slower.
_batching: Any = getmodule(DefaultRecordBatchBuilder)
_batching.lz4_encode = partial(codec.lz4_encode, level=1)
_batching.gzip_encode = partial(codec.gzip_encode, compresslevel=1)


def assignment_of(consumer: AIOKafkaConsumer) -> Any:
    """An object that each rebalance replaces."""
    return consumer._subscription.subscription.assignment


def position_of(consumer: AIOKafkaConsumer, tp: TopicPartition) -> int | None:
    """`consumer.position` would wait for a committed offset, and those mean nothing here."""
    state = assignment_of(consumer).state_value(tp)
    return int(state.position) if state.has_valid_position else None


async def wait_for_partitions(consumer: AIOKafkaConsumer, topic: str) -> set[int]:
    return set(await consumer._client._wait_on_metadata(topic))


async def refresh_metadata(consumer: AIOKafkaConsumer) -> None:
    await consumer._client.force_metadata_update()


def group_trouble(consumer: AIOKafkaConsumer) -> KafkaError | None:
    """Take the error at which the member waits. aiokafka would show it only to the next fetch."""
    try:
        if consumer._coordinator:
            consumer._coordinator.check_errors()
    except KafkaError as error:
        return error
    return None


async def close_producer(producer: AIOKafkaProducer) -> None:
    """Stop at once. `stop` alone would wait for the broker to take whatever is queued."""
    for step in producer.stop, producer._sender.close, producer.client.close:
        await close_within(_CLOSE_S, step())


async def close_consumer(consumer: AIOKafkaConsumer) -> None:
    """Stop a consumer that is in no group, within seconds."""
    for step in consumer.stop, consumer._client.close:
        await close_within(_CLOSE_S, step())


async def topic_id(consumer: AIOKafkaConsumer, topic: str) -> bytes | None:
    """None if the topic is missing, the broker has no ids, or it does not answer."""
    client = consumer._client
    connected = (node for (node, _), link in client._conns.items() if link.connected())
    try:
        node = next(connected, client.get_random_node())
        response = await client.send(node, _TopicIdRequest(topic))
    except (NotImplementedError, KafkaError):
        return None
    error_code, _, found, *_ = response.topics[0]
    return found if not error_code and any(found) else None


class _Uuid:
    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(16)

    repr = staticmethod(bytes.hex)


_TEXT, _NODES = types.CompactString("utf-8"), types.CompactArray(types.Int32)
_TAGS = "tags", types.TaggedFields
_BROKER = ("id", types.Int32), ("host", _TEXT), ("port", types.Int32), ("rack", _TEXT), _TAGS
_PARTITION = (
    *(("error_code", types.Int16), ("number", types.Int32)),
    *(("leader", types.Int32), ("leader_epoch", types.Int32)),
    *(("replicas", _NODES), ("in_sync", _NODES), ("offline", _NODES), _TAGS),
)
_TOPIC = (
    *(("error_code", types.Int16), ("name", _TEXT), ("id", _Uuid), ("internal", types.Boolean)),
    *(("partitions", types.CompactArray(*_PARTITION)), ("operations", types.Int32), _TAGS),
)


class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    SCHEMA = types.Schema(
        ("throttle_time_ms", types.Int32),
        ("brokers", types.CompactArray(*_BROKER)),
        ("cluster_id", _TEXT),
        ("controller_id", types.Int32),
        ("topics", types.CompactArray(*_TOPIC)),
        ("operations", types.Int32),
        _TAGS,
    )


class _MetadataRequest(RequestStruct):  # type: ignore[misc]
    """Version 10 is the first with topic ids, and aiokafka stops at 5."""

    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 3, 10, True, _MetadataResponse
    SCHEMA = types.Schema(
        ("topics", types.CompactArray(("id", _Uuid), ("name", _TEXT), _TAGS)),
        ("allow_auto_topic_creation", types.Boolean),
        ("include_cluster_operations", types.Boolean),
        ("include_topic_operations", types.Boolean),
        _TAGS,
    )


class _TopicIdRequest(Request[_MetadataRequest]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topic: str) -> None:
        self._topic = topic

    def build(self, struct: type[_MetadataRequest]) -> _MetadataRequest:
        return struct([(bytes(16), self._topic, {})], False, False, False, {})
