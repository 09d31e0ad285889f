"""What the HTTP server needs from a shell."""

from typing import Protocol

from freshrank.web.meters import Meters


class Backend(Protocol):
    meters: Meters

    def unready(self) -> str | None:
        """Why this process should not be sent requests yet, if it should not."""
