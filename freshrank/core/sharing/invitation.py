"""How a leader tells the standbys where to meet it. It travels in the trainer's report."""

import msgspec


class Invitation(msgspec.Struct, frozen=True):
    """Where a leader waits for followers."""

    host: str
    port: int
    name: str  # of this one meeting, as another may get its port later
    size: int  # the leader included
    terms: str  # `Member.terms`
