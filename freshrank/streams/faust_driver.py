"""Runs a role as a Faust agent. Nothing else touches Faust, or knows of its internals.

Faust gives the consumer group, its rebalances, and heartbeats on a thread of their own. Its
per-record path (over 100 µs a record) and its acks (which can lose records) are bypassed: each
fetch reaches the agent as one bundle, and is taken from the offsets that the role asks for. So a
bundle that Faust drops in a rebalance is simply fetched again.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import faust
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.errors import KafkaError
from faust.app.base import BootStrategy as BaseBootStrategy
from faust.transport.drivers import aiokafka as driver
from mode.threads import WorkerThread

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.aiokafka_patches import group_trouble
from freshrank.streams.kafka.fetching import METADATA_AGE_MS, Slice, consumer_options, fetch
from freshrank.streams.kafka.refusals import explain_group_trouble, raise_if_final
from freshrank.streams.kafka.waiting import cancel, close_within

_ROUND_TRIP_S = 0.02  # even a role with work to do waits so long for a fetch that it held back
_DROPPED_AFTER_S = 1.0
_STALLED_AFTER_S = 300
_LEAVE_S = 5

# Faust logs the start and stop of each of its services under the module of their class.
logging.getLogger(__name__).setLevel(logging.ERROR)


class Bundle(NamedTuple):
    """One fetch: a slice of each wanted partition, or Kafka's error."""

    slices: dict[TopicPartition, Slice]
    fetched_at: float
    error: KafkaError | None = None

    @property
    def is_live(self) -> bool:
        """Whether records have come, and no partition has more."""
        slices = self.slices.values()
        return all(one.at_end for one in slices) and any(one.records for one in slices)


class Role(Protocol):
    """A worker or the trainer. Its coroutines are never run at the same time."""

    group: str
    topics: tuple[str, ...]  # if these change, the role leaves its group and joins it anew
    exclusive: bool  # one member gets every partition, and the others stand by

    async def start(self) -> None: ...

    def wanted(self) -> Mapping[TopicPartition, int]:
        """Which partitions to read next, and from which offsets."""

    def patience_s(self) -> float:
        """How long a fetch may wait for records."""

    async def assign(self, partitions: set[int]) -> None: ...

    async def handle(self, bundle: Bundle) -> None:
        """Called for every fetch, even an empty one, so that it also serves as the timer."""

    async def close(self, *, drain: bool) -> None:
        """With `drain`, first commit what can be; after a failure, nothing may be."""


async def run_role(role: Role, settings: Settings, folder: Path, stop: asyncio.Event) -> None:
    """Run until `stop` is set, or set it and raise what went wrong."""
    app = None
    try:
        await _unless_stopped(role.start(), stop)
        while not stop.is_set():
            if app:
                await app.leave()
            app = _App(role, settings, folder)
            await app.start_until(stop)
    except KafkaError as trouble:
        raise_if_final(trouble)
        raise
    finally:
        stop.set()  # a role that fails takes the other with it, in good order
        await (app.close() if app else role.close(drain=False))


async def _unless_stopped(step: Coroutine[Any, Any, None], stop: asyncio.Event) -> None:
    working = asyncio.create_task(step)
    stopping: asyncio.Task[Any] = asyncio.create_task(stop.wait())
    done, waiting = await asyncio.wait([working, stopping], return_when="FIRST_COMPLETED")
    await cancel(*waiting)
    if working in done:
        working.result()


class _OldestTakesAll(RangePartitionAssignor):  # type: ignore[misc]
    """A member's id begins with its start time, so a newcomer never displaces the holder."""

    name = "oldest-takes-all"

    @classmethod
    def assign(cls, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        holder = min(members)
        held = super().assign(cluster, {holder: members[holder]})[holder]
        nothing = type(held)(cls.version, [], b"")
        return {member: held if member == holder else nothing for member in members}


class _DaemonThread(WorkerThread):
    """Faust's own would block the event loop, and the process's exit, until it had ended."""

    def start(self) -> None:
        self.daemon = True
        super().start()

    def stop(self) -> None:
        """The consumer has closed by now, and the thread ends by itself."""


class _Thread(driver.AIOKafkaConsumerThread):
    Worker = _DaemonThread
    app: Any
    _watching: "asyncio.Task[None] | None" = None

    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        role, settings = self.app.role, self.app.settings
        return AIOKafkaConsumer(
            **consumer_options(settings),
            client_id=f"freshrank-{time.time_ns():020d}",
            group_id=role.group,
            partition_assignment_strategy=[
                _OldestTakesAll if role.exclusive else self.app.assignor
            ],
            auto_offset_reset="none",
            metadata_max_age_ms=METADATA_AGE_MS,
            session_timeout_ms=int(settings.session_timeout),
            heartbeat_interval_ms=int(settings.session_timeout) // 10,
            rebalance_timeout_ms=30_000,
            max_poll_interval_ms=2**31 - 1,  # past it, even an idle standby would leave and hang
        )

    async def fetch_bundle(self, wanted: Mapping[TopicPartition, int], wait_s: float) -> Bundle:
        consumer = self._ensure_consumer()
        if paused := consumer.paused():
            consumer.resume(*paused)
            wait_s = max(wait_s, _ROUND_TRIP_S)
        try:
            slices = await fetch(consumer, wanted, wait_s)
        except KafkaError as error:
            return Bundle({}, time.monotonic(), error)
        if not slices:
            await asyncio.sleep(wait_s)
        bundle = Bundle(slices, time.monotonic())
        # A fetch made ahead would return with the first new record, and those that arrive while
        # this bundle is handled would wait for the one after. Only a backlog gains from it.
        if bundle.is_live:
            consumer.pause(*consumer.assignment())
        return bundle

    async def on_start(self) -> None:
        await super().on_start()
        self._watching = asyncio.create_task(self._watch_group())

    async def on_thread_stop(self) -> None:
        if self._watching:
            self._watching.cancel()
        await super().on_thread_stop()

    async def _watch_group(self) -> None:
        """A member that could not join is never asked to fetch, and would wait in silence."""
        while True:
            await asyncio.sleep(1)
            if trouble := group_trouble(self._ensure_consumer()):
                self.parent_loop.call_soon_threadsafe(self.app.note_group_trouble, trouble)

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Faust would report every partition as stuck, since nothing is ever acked."""


class _Consumer(driver.Consumer):
    app: Any
    _thread: _Thread

    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def seek_to_committed(self) -> Mapping[Any, int]:
        return {}

    def highwater(self, tp: Any) -> int:
        return 0

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        app, thread = self.app, self._thread
        with suppress(TimeoutError):
            async with asyncio.timeout(_DROPPED_AFTER_S):
                await app.handled.wait()
        async with app.lock:
            wanted, wait_s = app.role.wanted(), app.role.patience_s()
        bundle = await thread.call_thread(thread.fetch_bundle, wanted, wait_s)
        if not active_partitions:
            return {}
        app.handled.clear()
        tp = min(active_partitions)  # any partition can carry the bundle
        return {tp: [ConsumerRecord(*tp, 0, 0, 0, None, bundle, None, 0, 0, ())]}


class _Transport(driver.Transport):
    Consumer = _Consumer


class _Unopened(faust.Schema[Any, Any]):
    def loads_key(self, app: Any, message: Any, **_: Any) -> Any:
        return None

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class _App(faust.App):
    class BootStrategy(BaseBootStrategy):
        """Which of Faust's services start."""

        enable_kafka_producer = False  # roles bring their own; this one would ignore [security]

    def __init__(self, role: Role, settings: Settings, folder: Path) -> None:
        super().__init__(
            role.group,
            broker=[f"kafka://{address.strip()}" for address in settings.kafka.split(",")],
            datadir=folder / "faust",
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            stream_wait_empty=False,
            stream_recovery_delay=0,
        )
        self.role, self.settings = role, settings
        self.lock = asyncio.Lock()
        self.handled = asyncio.Event()
        self.retired = False
        self._unfed_s = 0
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._starting: asyncio.Task[None] | None = None
        self.handled.set()
        channel = self.topic(*role.topics, schema=_Unopened(), acks=False)
        self.agent(channel, name=role.group)(self._drive)
        self.on_partitions_assigned.connect(self._reassign)

    @property
    def has_failed(self) -> bool:
        return self._failure.done()

    async def start_until(self, stop: asyncio.Event) -> None:
        # A standby's `start` waits for an assignment that may never come.
        self._starting = asyncio.create_task(self.start())
        self._starting.add_done_callback(self._note_failure)
        stopping: asyncio.Future[Any] = asyncio.create_task(stop.wait())
        while not stop.is_set() and not self.has_failed and not self.retired:
            await asyncio.wait([stopping, self._failure], timeout=1, return_when="FIRST_COMPLETED")
            self._watch()
        stopping.cancel()
        if self.has_failed:
            self._failure.result()

    async def leave(self) -> None:
        """Leave the group, so that the others need not wait for the session to time out."""
        if self._starting:
            self._starting.cancel()
            await close_within(_LEAVE_S, self.stop())

    async def close(self) -> None:
        try:
            async with self.lock:
                self.retired = True
                await self.role.close(drain=not self.has_failed)
        finally:
            await self.leave()

    async def crash(self, reason: BaseException) -> None:
        self._fail(reason)

    def note_group_trouble(self, trouble: KafkaError) -> None:
        try:
            explain_group_trouble(trouble, self.role.group, self.settings)
        except FreshrankError as refusal:
            self._fail(refusal)

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)

    async def _drive(self, bundles: Any) -> None:
        async for bundle in bundles:
            await self._run_step(self.role.handle, bundle)
            self._unfed_s = 0
            self.handled.set()

    async def _reassign(self, app: Any, /, *arguments: Any, **_: Any) -> None:
        (assigned,) = arguments
        await self._run_step(self.role.assign, {tp.partition for tp in assigned})

    async def _run_step(self, step: Any, argument: object) -> None:
        """Faust would restart a failed agent and carry on. A role that fails ends the process."""
        async with self.lock:
            if not self.retired and not self.has_failed:
                topics = self.role.topics
                try:
                    await step(argument)
                    self.retired = self.role.topics != topics
                except Exception as error:
                    self._fail(error)

    def _watch(self) -> None:
        """Faust can hang in a rebalance. Count seconds, since a frozen process has not hung."""
        self._unfed_s = 0 if self.lock.locked() or self.unassigned else self._unfed_s + 1
        if self._unfed_s > _STALLED_AFTER_S:
            self._fail(
                FreshrankError(
                    f"the consumer group {self.role.group} has made no progress for "
                    f"{_STALLED_AFTER_S} s; check Kafka, and start this process again"
                )
            )

    def _note_failure(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self.has_failed and not self.retired:
            self._failure.set_exception(error)
