"""Keeping `examples` and `models` short, which takes the Delete right on them."""

import logging
from collections.abc import Mapping

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import trim

_log = logging.getLogger(__name__)


class Trimmer:
    """Deletes old records. What Kafka refuses is asked for again, and is among `stalls`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._owed: dict[tuple[str, int], int] = {}
        self.stalls: list[str] = []

    def trim(self, before: Mapping[tuple[str, int], int]) -> None:
        """Delete the records below each (topic, partition)'s offset."""
        if not before:
            return
        self._owed |= before
        try:
            trim(self._settings, self._owed)
        except FreshrankError as error:
            topics = " and ".join(sorted({topic for topic, _ in self._owed}))
            stall = (
                f"Old records of {topics} cannot be deleted, so the brokers' disks will fill. "
                "The trainer's login needs the Delete right on both of its topics."
            )
            if not self.stalls:
                _log.error("%s (%s)", stall, error)
            self.stalls = [stall]
        else:
            self._owed, self.stalls = {}, []
