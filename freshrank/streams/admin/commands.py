"""An operator's commands. Each goes through Kafka, and returns once it is reported done."""

import time
import uuid
from collections.abc import Callable
from contextlib import closing

import msgspec

from freshrank.config import Settings
from freshrank.core.fingerprint import Part, check_rollback, differences
from freshrank.errors import FreshrankError
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka.admin import offset_ranges, partition_counts
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics import control
from freshrank.streams.topics.control import Control, read_control
from freshrank.streams.topics.layout import FORGET_HEADER, ensure_topics
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.topics.trainer_report import CheckpointName, TrainerReport

_PATIENCE_S = 120
_EXPIRY_S = 30  # of a rollback or a promotion


def set_paused(settings: Settings, paused: bool) -> bool:
    """Whether a trainer has confirmed it. One that is not running obeys when it starts."""
    trainer = read_control(settings).trainer
    _order(settings, control.PAUSE_KEY, control.Pause(CONTROL.version, paused))
    if not trainer or not trainer.is_recent(settings):
        return False
    return _wait(settings, lambda now: now.trainer is not None and now.trainer.paused == paused)


def kept_versions(settings: Settings) -> list[CheckpointName]:
    """The versions that a rollback can return to, the oldest first."""
    trainer = read_control(settings).trainer
    if not trainer:
        return []
    good = (name for name in trainer.checkpoints if not name.held)
    return [n for n in good if not differences(Part.RANKER, n.fingerprint, trainer.fingerprint)]


def roll_back(settings: Settings, version: int | None) -> CheckpointName:
    """With no `version`, to the newest that had learned less than the model has now."""
    trainer = read_control(settings).trainer
    if not trainer or not trainer.is_recent(settings):
        raise FreshrankError("no trainer is running, and a rollback needs one; start `run` first")
    kept = kept_versions(settings)
    earlier = [name for name in kept if name.impressions < trainer.tally.learned.impressions]
    fitting = earlier if version is None else [name for name in kept if name.version == version]
    if not fitting:
        for name in trainer.checkpoints:
            if name.version == version and not name.held:
                check_rollback(name.fingerprint, trainer.fingerprint)
        wanted = "no earlier version" if version is None else f"no version {version}"
        raise FreshrankError(f"{wanted} is kept; `freshrank rollback --list` shows those that are")

    order = control.Rollback(CONTROL.version, uuid.uuid4().hex, fitting[-1].version, _expiry_ms())
    _order(settings, control.ROLLBACK_KEY, order)
    if error := _answer(settings, lambda now: now.last_rollback == order.id).rollback_error:
        raise FreshrankError(f"nothing was rolled back: {error}")
    return fitting[-1]


def promote(settings: Settings, arm: str | None) -> TrainerReport:
    """Give all users to that arm or, with None, undo that. Return the report that confirms it."""
    trainer = read_control(settings).trainer
    if not trainer or not trainer.is_recent(settings):
        raise FreshrankError("no trainer is running, and a promotion needs one; start `run` first")
    trainer.roster.check_promotion(arm)  # as the trainer will, in case that has changed
    order = control.Promotion(CONTROL.version, uuid.uuid4().hex, arm, _expiry_ms())
    _order(settings, control.PROMOTION_KEY, order)
    report = _answer(settings, lambda now: now.last_promotion == order.id)
    if report.promotion_error:
        raise FreshrankError(report.promotion_error)
    return report


def forget(settings: Settings, user: str) -> bool:
    """Whether a worker has confirmed it. One that is not running erases the user when it starts."""
    before = read_control(settings)  # refuses a mistyped prefix, which must not look like success
    layout = ensure_topics(settings)
    topic, number = layout.topics.users, partition_of(user, layout.partitions)
    # Once there has been a stray, the user's attributes may lie in any partition.
    numbers = range(partition_counts(settings, [topic])[topic]) if layout.has_copies else [number]
    with closing(Sender(settings)) as sender:
        for one in numbers:
            sender.send(topic, user, None, headers=[(FORGET_HEADER, b"")], partition=one)
    sent_to = [(topic, one) for one in numbers]
    copied_to, key = (layout.topics.rekeyed().users, number), control.partition_key(number)
    ends: dict[tuple[str, int], int] = {}

    def has_passed(now: Control, partition: tuple[str, int]) -> bool:
        if partition not in ends:
            ends[partition] = offset_ranges(settings, [partition])[partition].stop
        return now.progress().get(partition, 0) >= ends[partition]

    def erased(now: Control) -> bool:
        report = now.partitions[key]
        partitions = [*sent_to, copied_to] if report.frontier else sent_to
        return all(has_passed(now, partition) for partition in partitions) and not report.forgetting

    is_running = key in before.partitions and before.partitions[key].is_recent(settings)
    return is_running and _wait(settings, erased)


def _order(settings: Settings, key: bytes, command: msgspec.Struct) -> None:
    topic = ensure_topics(settings).topics.control
    with closing(Sender(settings)) as sender:
        sender.send(topic, key.decode(), msgspec.msgpack.encode(command))


def _expiry_ms() -> int:
    return now_ms() + 1000 * _EXPIRY_S


def _answer(settings: Settings, is_answer: Callable[[TrainerReport], bool]) -> TrainerReport:
    """The trainer's first report that answers an order which expires."""
    answers = []

    def answered(now: Control) -> bool:
        if now.trainer and is_answer(now.trainer):
            answers.append(now.trainer)
        return bool(answers)

    if not _wait(settings, answered, 2 * _EXPIRY_S):
        raise FreshrankError(
            "no trainer answered, and the order has expired; check `freshrank status`"
        )
    return answers[0]


def _wait(
    settings: Settings, is_done: Callable[[Control], bool], patience_s: int = _PATIENCE_S
) -> bool:
    deadline = time.monotonic() + patience_s
    while not is_done(read_control(settings)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.3)
    return True
