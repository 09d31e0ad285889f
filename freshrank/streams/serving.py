"""The Kafka shell, as the HTTP server sees it."""

from freshrank.streams.trainer import TrainerRole
from freshrank.streams.worker import Worker
from freshrank.web.meters import Meters


class Process:
    """The server starts first, so that it can answer probes while the roles are still loading."""

    def __init__(self, meters: Meters) -> None:
        self.meters = meters
        self.roles: list[Worker | TrainerRole] = []

    def unready(self) -> str | None:
        if not self.roles:
            return "starting"
        return next(filter(None, (role.unready() for role in self.roles)), None)
