"""A standby's side of `trainers`: it answers the leader's invitations, and learns its share."""

import asyncio
import gc
import logging
import threading
import time
from collections import deque
from contextlib import closing

from aiokafka import ConsumerRecord

from freshrank.config import Settings
from freshrank.core.sharing.follower import Follower
from freshrank.core.sharing.group import Ticket, TrainerLostError
from freshrank.core.sharing.invitation import Invitation
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S, raise_if_final
from freshrank.streams.kafka.waiting import cancel
from freshrank.streams.topics.control import Control
from freshrank.streams.topics.replica import read_items
from freshrank.streams.trainer.leading import timeout_s

_POLL_S = 0.1
_MOST_UNREAD = 8  # polls of `items`, which cover the time between two roll calls
_log = logging.getLogger(__name__)


async def follow(settings: Settings, topics: Topics) -> None:
    """Until it is cancelled, or its own learning fails."""
    while True:
        try:
            async with (
                TopicReader(settings, topics.items) as items,
                TopicReader(settings, topics.control) as commands,
            ):
                await _Volunteer(settings).run(items, commands)
        except KAFKA_TROUBLE as trouble:
            raise_if_final(trouble)
            _log.warning("This standby has trouble with Kafka: %r", trouble)
            await asyncio.sleep(RETRY_S)


class _Volunteer:
    """It reads Kafka on the event loop. A thread does the rest, and alone touches the catalogue."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._catalogue = Catalogue(settings.max_catalogue, settings.declared)
        self._unread: deque[list[ConsumerRecord]] = deque()
        self._invitation: Invitation | None = None
        self._stop = threading.Event()
        self._told = ""

    async def run(self, items: TopicReader, commands: TopicReader) -> None:
        """It returns if `items` is re-created."""
        async for records in items.catch_up():
            await asyncio.to_thread(read_items, self._catalogue, records)
        control, restarts = Control(), items.restarts
        async for records in commands.catch_up():
            self._read_control(control, records)
        working = asyncio.create_task(asyncio.to_thread(self._work))
        try:
            while not working.done() and items.restarts == restarts:
                self._read_control(control, await commands.poll(_POLL_S))
                if len(self._unread) < _MOST_UNREAD and (records := await items.poll()):
                    self._unread.append(records)
            if working.done():
                working.result()
        finally:
            self._stop.set()  # which the thread sees at the next roll call
            await cancel(working)

    def _read_control(self, control: Control, records: list[ConsumerRecord]) -> None:
        for record in records:
            control.note(record.topic, record.key, record.value)
        self._invitation = control.trainer.invitation if control.trainer else None

    def _work(self) -> None:
        while not self._stop.is_set():
            follower = Follower(self._settings, self._catalogue)
            if not (called := self._wait_for_call(follower.terms())):
                return
            try:
                with closing(called.join(self._settings.trainer_host)) as group:
                    _log.info("Sharing the work, as trainer %d of %d.", group.rank + 1, group.size)
                    follower.follow(group, self._goes_on)
            except TrainerLostError as loss:
                _log.warning("The other trainers have gone (%s); standing by.", loss)
            del follower
            gc.collect()  # its tables, before the next one's are filled

    def _wait_for_call(self, terms: str) -> Ticket | None:
        ticket, retry_at = None, 0.0
        while self._goes_on():
            invitation = self._invitation
            try:
                if ticket and ticket.is_called:
                    return ticket
                if ticket and invitation in (ticket.invitation, None):
                    pass  # a leader that is gone fails the question above
                elif invitation and invitation.terms != terms:
                    self._tell("its release or its model settings are not the leader's")
                elif invitation and time.monotonic() >= retry_at:
                    ticket = Ticket(invitation, timeout_s(self._settings))
            except TrainerLostError as loss:
                ticket, retry_at = None, time.monotonic() + RETRY_S
                self._tell(f"the leader does not answer ({loss})")
            self._stop.wait(_POLL_S)
        return None

    def _goes_on(self) -> bool:
        while self._unread:
            read_items(self._catalogue, self._unread.popleft())  # the leader reports bad ones
        return not self._stop.is_set()

    def _tell(self, reason: str) -> None:
        if reason != self._told:
            self._told = reason
            _log.warning("This trainer cannot share the work, since %s.", reason)
