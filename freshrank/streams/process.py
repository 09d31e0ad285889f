"""The Kafka shell, as the HTTP server sees it."""

from itertools import product

from freshrank.config import Settings
from freshrank.runtime.http_error import HttpError
from freshrank.runtime.metrics import Metrics
from freshrank.schema.assignment import Assignment
from freshrank.schema.queries import Answer, FindSimilar, Question
from freshrank.streams.admin.observer import Observer
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.assignment_watch import NO_TRAINER_YET
from freshrank.streams.topics.control import partition_key
from freshrank.streams.topics.layout import Layout
from freshrank.streams.trainer.role import TrainerRole
from freshrank.streams.worker.role import Worker
from freshrank.web.backend import Elsewhere


class Process:
    """The HTTP server's backend in a `run` process.

    The server starts first, so that it can answer probes while the roles are still loading.
    """

    def __init__(self, settings: Settings, layout: Layout, metrics: Metrics) -> None:
        self.metrics = metrics
        self.deployment = layout.deployment
        self.observer = Observer(settings, layout, metrics)
        self.roles: list[Worker | TrainerRole] = []
        self._settings = settings
        self._partitions = layout.partitions

    def unready(self) -> str | None:
        if not self.roles:
            return "starting"
        if cause := next(filter(None, (role.unready() for role in self.roles)), None):
            return cause
        return None if self.metrics.status else "reading where the other workers are"

    def assignment(self) -> Assignment:
        if not self.metrics.status:  # until then, the report may be an earlier one
            raise HttpError(503, "this process is still reading the trainer's report")
        if not (report := self.observer.control.trainer):
            raise HttpError(503, NO_TRAINER_YET)
        return report.assignment

    async def answer(self, question: Question, *, explain: bool) -> Answer | Elsewhere:
        if isinstance(question, FindSimilar):  # any worker will do; the item spreads the load
            first = partition_of(str(question.item), self._partitions)
            numbers = [*range(first, self._partitions), *range(first)]
            wanted = "any partition"
        else:
            numbers = [partition_of(str(question.user), self._partitions)]
            wanted = f"this user's partition, {numbers[0]}"
        for role, number in product(self.roles, numbers):
            if isinstance(role, Worker) and role.is_assigned(number):
                return await role.answer(number, question, explain=explain)
        for number in numbers:
            report = self.observer.control.partitions.get(partition_key(number))
            if report and report.address and report.is_recent(self._settings):
                return Elsewhere(report.address)
        raise HttpError(503, f"no worker is serving {wanted}")
