"""Writing keyed records in the background, without ever losing one in silence."""

import atexit
import threading
from contextlib import suppress

from kafka import KafkaProducer
from kafka.errors import KafkaError, KafkaTimeoutError, UnknownError

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import (
    BACKOFF_MS,
    CONNECT_TIMEOUT_MS,
    admin_client,
    require_topic,
)
from freshrank.streams.kafka.connection import blocking_options, codec_of
from freshrank.streams.kafka.partitioning import partition_of

# kafka-python queues without limit, so we wait for the broker each time this much has been queued.
_MAX_QUEUED_BYTES = 32 * 1024 * 1024
_BYTES_PER_FUTURE = 1024


class Sender:
    """An idempotent producer, connected on first use and safe to share between threads.

    A record that the broker refuses, or does not acknowledge within `delivery_timeout_ms`, makes
    the next `send`, `flush` or `close` raise. After that the sender works again.
    """

    def __init__(self, settings: Settings, delivery_timeout_ms: int = 60_000) -> None:
        self._settings = settings
        self._address = settings.kafka
        self._connection = blocking_options(settings)
        self._codec = codec_of(settings)
        self._timeout_ms = delivery_timeout_ms
        self._lock = threading.RLock()
        self._producer: KafkaProducer | None = None
        self._partitions: dict[str, int] = {}
        self._failures: list[Exception] = []
        self._queued_bytes = 0
        self._closed = False

    def send(
        self,
        topic: str,
        key: str,
        value: bytes | None,
        headers: list[tuple[str, bytes]] | None = None,
        partition: int | None = None,
    ) -> None:
        """Queue a record, stamped with the wall time, by default for its key's partition. If this
        raises, it was not queued."""
        with self._lock:
            if self._closed:
                raise FreshrankError("this client is closed; make a new one")
            if self._failures or self._queued_bytes > _MAX_QUEUED_BYTES:
                self.flush()
            try:
                if topic not in self._partitions:  # the producer would wait, and not say why
                    with admin_client(self._settings) as admin:
                        self._partitions[topic] = require_topic(self._settings, admin, topic)
                producer = self._producer or self._connect()
                if partition is None:
                    partition = partition_of(key, self._partitions[topic])
                future = producer.send(topic, value, key.encode(), headers, partition=partition)
            except KafkaError as error:
                raise FreshrankError(f"cannot send to Kafka at {self._address}: {error}") from error
            future.add_errback(self._failures.append)
            self._queued_bytes += len(value or b"") + _BYTES_PER_FUTURE

    def flush(self) -> None:
        """Wait until the broker has every record queued so far."""
        with self._lock:
            while self._producer:
                try:
                    self._producer.flush(1.5 * self._timeout_ms / 1000)
                    break
                except UnknownError:
                    continue  # a batch too large for its topic was split; wait for the halves
                except KafkaTimeoutError as error:
                    raise FreshrankError(
                        f"Kafka at {self._address} has not confirmed the events sent earlier; "
                        "check that it is running, and send them again with the same ids"
                    ) from error
            self._queued_bytes = 0
            if failures := self._failures:
                # After one refusal, kafka-python's idempotent producer fails all later records.
                self._disconnect()
                raise FreshrankError(
                    f"Kafka at {self._address} did not confirm {len(failures):,} of the events "
                    f"sent earlier ({failures[0]}); send them again with the same ids"
                ) from failures[0]

    def close(self) -> None:
        """Flush and disconnect. Closing again does nothing."""
        with self._lock:
            self._closed = True
            try:
                self.flush()
            finally:
                self._disconnect()

    def _connect(self) -> KafkaProducer:
        self._producer = KafkaProducer(
            **self._connection,
            bootstrap_timeout_ms=CONNECT_TIMEOUT_MS,
            max_block_ms=self._timeout_ms,
            delivery_timeout_ms=self._timeout_ms,
            request_timeout_ms=self._timeout_ms // 3,
            reconnect_backoff_max_ms=1000,
            retry_backoff_ms=BACKOFF_MS,
            enable_idempotence=True,
            acks="all",
            compression_type=self._codec,
            linger_ms=20,
            batch_size=256 * 1024,
            allow_auto_create_topics=False,
            metrics_enabled=False,
        )
        # Runs before the producer's own exit hook, which waits only a second and reports nothing.
        atexit.register(self.close)
        return self._producer

    def _disconnect(self) -> None:
        atexit.unregister(self.close)
        if self._producer:
            with suppress(KafkaTimeoutError):  # flush has just reported it
                self._producer.close(timeout=1)
        self._producer, self._partitions, self._failures = None, {}, []
