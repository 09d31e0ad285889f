"""The trainer's role: of all the processes that offer it, one leads and the others stand by.

With `trainers` above 1, the leader asks standbys to share its work.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.core.fingerprint import Part, differences, fingerprint_of, parts_of
from freshrank.core.sharing.group import TrainerLostError
from freshrank.core.sharing.shares import check_trainers
from freshrank.errors import FreshrankError
from freshrank.models.registry import ranker_layout
from freshrank.schema.assignment import CONTROL_ARM
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S, raise_if_final
from freshrank.streams.kafka.waiting import cancel
from freshrank.streams.topics.control import read_control
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.trainer_report import TrainerReport
from freshrank.streams.trainer.checkpoint_store import CheckpointStore
from freshrank.streams.trainer.following import follow
from freshrank.streams.trainer.session import TrainerSession
from freshrank.streams.trainer.uploading import Pace

_log = logging.getLogger(__name__)


class TrainerRole:
    """Runs a `TrainerSession` while this process leads, and a new one after trouble."""

    exclusive = True

    def __init__(self, settings: Settings, layout: Layout, folder: Path) -> None:
        check_trainers(settings, layout.partitions)
        self.group = layout.topics.trainers
        self.topics: tuple[str, ...] = (layout.topics.examples,)
        self._settings = settings
        self._layout = layout
        self._store = CheckpointStore(settings, folder, layout.deployment)
        self._pace = Pace()
        self._session: TrainerSession | None = None
        self._following: asyncio.Task[None] | None = None
        self._begin_after = 0.0
        self._is_ready = False

    def unready(self) -> str | None:
        """A standby is ready: it has nothing to load until it is chosen."""
        if self._following and self._following.done():
            return "the trainer has failed at its share of the work; see its log"
        return None if self._is_ready else "the trainer is joining its group or loading its model"

    async def start(self) -> None:
        """Nothing is loaded until this process is chosen to lead."""
        if report := (await asyncio.to_thread(read_control, self._settings)).trainer:
            layout = await asyncio.to_thread(ranker_layout, self._settings)
            for change in changes_from(report, self._settings, layout):
                _log.warning("Once this process leads, %s.", change)

    def wanted(self) -> dict[TopicPartition, int]:
        return self._session.wanted() if self._session else {}

    def patience_s(self) -> float:
        return 0 if self._session and self._session.is_busy else 0.1

    async def assign(self, partitions: set[int]) -> None:
        if partitions:
            await self._stop_following()
            return
        await self._end_session()
        self._is_ready = True
        if self._following:
            return
        _log.info("Another process is the trainer; standing by.")
        if self._settings.trainers > 1:
            self._following = asyncio.create_task(self._follow())

    async def handle(self, bundle: Bundle) -> None:
        try:
            if bundle.error:
                raise bundle.error
            if self._session:
                await self._session.handle(bundle)
            elif time.monotonic() >= self._begin_after:
                self._is_ready = False
                gc.collect()  # the last session, whose error may hold its whole model in a cycle
                self._session = TrainerSession(
                    self._settings, self._layout, self._store, self._pace
                )
                await self._session.begin()
                self._is_ready = True
        except KAFKA_TROUBLE as trouble:
            await self._end_session()
            raise_if_final(trouble)
            _log.warning("Reloading the last checkpoint after trouble with Kafka: %r", trouble)
            self._begin_after = time.monotonic() + RETRY_S
        except TrainerLostError as loss:
            await self._end_session()
            _log.warning("Reloading the last checkpoint, since a trainer is lost: %s.", loss)
            self._begin_after = time.monotonic() + RETRY_S
        except BaseException:
            await self._end_session()  # its state may be half updated, and must not be saved
            raise

    async def close(self, *, drain: bool) -> None:
        try:
            if self._session and drain:
                await self._session.save()
        except (*KAFKA_TROUBLE, TrainerLostError) as trouble:
            _log.warning("The next trainer will begin at the checkpoint before: %r", trouble)
        finally:
            await self._stop_following()
            await self._end_session()

    async def _follow(self) -> None:
        """One that fails does not try again, or it would keep sending all back to a checkpoint."""
        try:
            await follow(self._settings, self._layout.topics)
        except FreshrankError as error:
            _log.error("This trainer shares no more work until it is restarted: %s", error)
        except Exception:
            _log.exception("This trainer shares no more work until it is restarted.")

    async def _stop_following(self) -> None:
        following, self._following = self._following, None
        await cancel(following)

    async def _end_session(self) -> None:
        session, self._session, self._is_ready = self._session, None, False
        if session:
            await session.close()


def changes_from(
    report: TrainerReport, settings: Settings, layout: Mapping[str, object] | None = None
) -> Iterator[str]:
    """What a trainer with these settings would change, of the one that wrote the report."""
    then, own, roster = report.fingerprint, fingerprint_of(settings, layout), report.roster
    warm = (one.fingerprint for key, one in roster.rankers.items() if roster.is_warm(key))
    is_trained = any(not differences(Part.RANKER, one, own) for one in warm)
    for part in parts_of(then):
        if changed := differences(part, then, own):
            is_promotion = part == Part.RANKER and is_trained
            what = "gives the control an arm's" if is_promotion else "replaces the"
            yield f"it {what} {part}: {changed}"
    theirs, ours = (
        ", ".join(
            f"{name} {100 * arms[name].share:g}%" for name in sorted(arms.keys() - {CONTROL_ARM})
        )
        for arms in (roster.arms, settings.arms)
    )
    if theirs != ours:
        yield f"the arms go from {theirs or 'none'} to {ours or 'none'}"
