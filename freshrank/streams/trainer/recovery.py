"""How a trainer finds its state: in a checkpoint or, with none, on `models` and `examples`."""

import asyncio
import copy
from typing import NamedTuple

import msgspec

from freshrank.config import Settings
from freshrank.core.fingerprint import Part, differences
from freshrank.core.training import carry_over
from freshrank.core.training.carry_over import replaced_parts
from freshrank.core.training.gates import Gates
from freshrank.core.training.progress import Cursor
from freshrank.core.training.stored import Earlier, Stored, UnreadableError
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka.admin import offset_ranges, topic_ids
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import announce, now_ms
from freshrank.streams.topics.trainer_report import CheckpointName, ReadPosition, TrainerReport
from freshrank.streams.topics.versions import Version
from freshrank.streams.trainer import rereading
from freshrank.streams.trainer.checkpoint_store import CheckpointStore

# A position, the partitions in which it no longer exists, and whether it is saved.
_Loaded = tuple[ReadPosition, list[int], bool]


class Recovered(NamedTuple):
    """Where a trainer that has been loaded goes on."""

    position: ReadPosition
    is_saved: bool  # whether the report names a checkpoint of this very state


def watched_ids(settings: Settings, layout: Layout) -> dict[str, str | None]:
    """The ids of the topics in which the trainer keeps offsets."""
    names = layout.topics.examples, layout.topics.models, layout.topics.items
    found = topic_ids(settings, names)
    for name in names:
        if name not in found:
            raise KafkaUnavailableError(
                f"the topic {name} is missing; if it was deleted, restart a process to create it"
            )
    return found


class Recovery:
    """One attempt to load the deployment's state into a trainer that has learned nothing yet."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        store: CheckpointStore,
        trainer: Trainer,
        gates: Gates,
    ) -> None:
        self._settings = settings
        self._layout = layout
        self._topics = layout.topics
        self._store = store
        self._trainer = trainer
        self._gates = gates
        self._report = TrainerReport(CONTROL.version, 0, trainer.bundle.fingerprint)
        self._ids: dict[str, str | None] = {}
        self._held: list[range] = []  # the offsets of each partition of `examples`
        self._version: Version | None = None  # the last on `models`, once that has been read

    async def find_report(self, last: TrainerReport | None) -> TrainerReport:
        """The report to go on from, given the last on `control`."""
        await asyncio.to_thread(self._survey)
        if last and last.version:
            self._report = copy.deepcopy(last)
        else:
            await self._look_on_models()
        report = self._report
        if self._is_new(self._topics.items, report):
            report.items_checked = {}
        if self._is_new(self._topics.models, report):
            report.served = {}
            self._announce(f"The topic {self._topics.models} was re-created, and is filled anew.")
        return report

    async def load(self) -> Recovered:
        """Bring the trainer and the report into line. The catalogue must be up to date."""
        report, bundle = self._report, self._trainer.bundle
        if report.version:
            position, lost, is_saved = await self._load_newest()
        else:
            position = ReadPosition.at([Cursor()] * len(self._held))
            lost, is_saved = self._lost(position.cursors, report), False
        if lost:
            position = self._skip(position, lost)
        if lost or not is_saved:
            report.checkpoints = [name.for_rollback_only() for name in report.checkpoints]
        report.topic_ids, bundle.version = self._ids, report.version  # versions only rise
        report.fingerprint = bundle.fingerprint
        is_saved &= not self._trainer.tally.experiments.deploy(now_ms())
        return Recovered(position, is_saved and not lost)

    def _survey(self) -> None:
        self._ids = watched_ids(self._settings, self._layout)
        partitions = [(self._topics.examples, number) for number in range(self._layout.partitions)]
        ranges = offset_ranges(self._settings, partitions)
        self._held = [ranges[one] for one in partitions]

    async def _look_on_models(self) -> None:
        """`control` has none: this is a new deployment, unless a version has been published."""
        if version := await self._read_models():
            self._report = self._report_of(version) or self._report
            self._report.version = version.number
            self._announce(
                f"The topic {self._topics.control} had lost the trainer's report, so the trainer "
                f"goes on from what version {version.number} holds. If you had paused learning, "
                "pause it again."
            )
        elif any(held.start for held in self._held):
            self._announce(
                f"Neither {self._topics.control} nor {self._topics.models} knows of the model that "
                "was trained here, so a new one begins. Users' histories and dislikes are kept."
            )

    async def _load_newest(self) -> _Loaded:
        """A checkpoint has the optimiser's state, so it is preferred unless that loses examples."""
        report = self._report
        names = [name for name in report.checkpoints if name.cursors]
        published = report.published.cursors if report.published else None
        best = [n for n in names if not self._lost(n.cursors, report) or n.cursors == published]
        try:
            return await self._load_checkpoint(best)
        except UnreadableError as error:
            problem = str(error)
        version = await self._read_models()
        if version and version.number >= report.version:
            return await self._adopt(version, names, problem)
        try:
            return await self._load_checkpoint(names)
        except UnreadableError as error:
            raise FreshrankError(
                f"version {report.version} is not on {self._topics.models}, and no checkpoint can "
                f"be loaded: {error}. Put one back, or give this process the --checkpoints of the "
                "one that wrote it; else start afresh with another --prefix and --state."
            ) from error

    async def _load_checkpoint(self, names: list[CheckpointName]) -> _Loaded:
        report, bundle = self._report, self._trainer.bundle
        name, stored = await asyncio.to_thread(self._store.newest, names)
        del report.checkpoints[report.checkpoints.index(name) + 1 :]
        was_warming_up = bool(report.served) and bool(
            replaced_parts(report.served, name.fingerprint)
        )
        # A held checkpoint is not what is being served, and the gate must know what is.
        is_held = name.held or any(ranker.held for ranker in stored.roster.rankers.values())
        served = await self._read_served() if is_held else None
        if (
            name.held
            and served
            and not differences(Part.RANKER, served.fingerprint, bundle.fingerprint)
        ):
            self._gates.control.serve(served.rows, whole=True)
            self._gates.control.holding = not was_warming_up
        await self._restore(stored, served)
        if served:
            await asyncio.to_thread(self._gates.resume, served)
        is_saved = name.fingerprint == bundle.fingerprint
        is_saved &= stored.roster.rankers.keys() == self._trainer.roster.rankers.keys()
        return ReadPosition(name.cursors, name.opened), self._lost(name.cursors, report), is_saved

    async def _adopt(self, version: Version, names: list[CheckpointName], problem: str) -> _Loaded:
        """Go on from the last version, and the report that came with it."""
        report, trainer, topic = self._report, self._trainer, self._topics.examples
        report.version, then = version.number, self._report_of(version) or report
        position = then.published or await self._estimate_position(names)
        before = len(report.checkpoints)
        report.checkpoints = await asyncio.to_thread(self._store.whole, report.checkpoints)
        self._announce(
            f"No checkpoint could be resumed ({problem}), so the trainer has come back from "
            f"version {version.number} on {self._topics.models}. The optimiser's state starts "
            f"afresh, and {before - len(report.checkpoints)} of the {before} versions kept for "
            "rollbacks are gone. Set --checkpoints to storage that outlives the machine."
        )
        tally = copy.deepcopy(then.tally)
        await self._restore(
            Stored(version.fingerprint, tally, version.rows, version.number, then.roster)
        )

        lost = self._lost(position.cursors, then)
        for number, (held, cursor) in enumerate(zip(self._held, position.cursors, strict=True)):
            if number not in lost:
                start = max(position.opened[number], held.start)
                await rereading.reopen(self._settings, topic, trainer, number, start, cursor)
        if (missing := then.open_impressions - len(trainer.open)) > 0:
            self._announce(
                f"{missing:,} open impressions were no longer on {topic}, and are not learned."
            )
        return position, lost, False

    async def _estimate_position(self, names: list[CheckpointName]) -> ReadPosition:
        """For a version that does not state its own: count on from the newest checkpoint's."""
        report, starts = self._report, [held.start for held in self._held]
        cursors = names[-1].cursors if names else [Cursor(start) for start in starts]
        closings = max(report.tally.learned.impressions - names[-1].impressions, 0) if names else 0
        if not self._lost(cursors, report):
            cursors = await rereading.cursors_after(self._settings, self._topics, cursors, closings)
        if not names or names[-1].version != report.version or closings:
            self._announce(
                f"Version {report.version} does not say which examples it had learned. The "
                "trainer has estimated that, so a few may be learned and counted twice, or never."
            )
        return ReadPosition(cursors, starts)

    async def _restore(self, newest: Stored, served: Stored | None = None) -> None:
        """What is being served comes back from `models` if no checkpoint has it."""
        roster = msgspec.structs.replace(newest.roster, assignment=self._report.assignment)
        newest = newest._replace(roster=roster)  # no user moves because a checkpoint is older
        earlier = [Earlier(served.fingerprint, lambda: served)] if served else []
        earlier += self._store.earlier(self._report.checkpoints)
        for notice in await asyncio.to_thread(carry_over.restore, self._trainer, newest, earlier):
            self._announce(notice)
        if differences(Part.RANKER, newest.fingerprint, self._trainer.bundle.fingerprint):
            self._gates.control.holding = self._report.held = (
                False  # that verdict was on another ranker
            )

    def _lost(self, cursors: list[Cursor], written: TrainerReport) -> list[int]:
        """The partitions of `examples` that no longer hold their cursor."""
        if len(cursors) != len(self._held):
            raise FreshrankError(
                f"the model was trained with {len(cursors)} partitions, and the topics now have "
                f"{len(self._held)}. Users cannot move between them; start afresh with another "
                "--prefix."
            )
        is_new = self._is_new(self._topics.examples, written)
        return [
            number
            for number, (cursor, held) in enumerate(zip(cursors, self._held, strict=True))
            if is_new or not held.start <= cursor.offset <= held.stop
        ]

    def _skip(self, position: ReadPosition, lost: list[int]) -> ReadPosition:
        """Go on at the start of those partitions. What was open in them may never be closed."""
        report, topic = self._report, self._topics.examples
        self._trainer.abandon(lost)
        cursors, opened = list(position.cursors), list(position.opened)
        for number in lost:
            cursors[number] = Cursor(self._held[number].start)
            opened[number] = self._held[number].start
        if self._is_new(topic, report):
            what = "was re-created"
        else:
            what = "was cut, though it must have retention.ms=-1 and retention.bytes=-1"
        self._announce(
            f"The topic {topic} {what}. The trainer goes on at the start of partitions "
            f"{', '.join(map(str, lost))}; whatever it had yet to learn from them is lost."
        )
        report.examples_lost, report.published = True, ReadPosition(cursors, opened)
        return report.published

    def _is_new(self, topic: str, written: TrainerReport) -> bool:
        then, now = written.topic_ids.get(topic), self._ids[topic]
        return bool(then and now and then != now)

    async def _read_models(self) -> Version | None:
        self._version = self._version or await rereading.last_version(
            self._settings, self._topics.models
        )
        return self._version

    async def _read_served(self) -> Stored | None:
        if version := await self._read_models():
            then = self._report_of(version) or self._report
            return Stored(
                version.fingerprint, then.tally, version.rows, version.number, then.roster
            )
        return None

    def _report_of(self, version: Version) -> TrainerReport | None:
        return TrainerReport.decode(version.report, self._topics.models) if version.report else None

    def _announce(self, text: str) -> None:
        announce(self._report.notices, text)
