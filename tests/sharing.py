"""Several trainers with no broker: real Gloo, and a thread for each follower."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from freshrank.config import Settings
from freshrank.core.sharing.follower import Follower
from freshrank.core.sharing.group import Meeting, Ticket
from freshrank.embedded.shell import Embedded
from freshrank.inputs.files import Files
from freshrank.inputs.files.batches import batches, profiles
from freshrank.schema.events import NEVER, NO_EVENTS
from freshrank.schema.examples import SERIAL_BITS, Examples
from freshrank.state.items.catalogue import Catalogue
from tests.deployment import PATIENCE_S

HOST, PARTITIONS = "127.0.0.1", 8


def joined(settings: Settings, files: Files, folder: Path) -> tuple[Catalogue, Examples]:
    """A log's examples, with its users dealt into partitions."""
    log, items, users = files
    with Embedded(settings, folder) as shell:
        shell.listings.update_all(items)
        for events in profiles(users, settings.declared):
            shell.join(events, shell.clock)
        parts = []
        for events, _ in batches(log, settings.feedback_delay, 0):
            events.rows["at"] = events.rows["ts"].clip(min=shell.clock)
            parts.append(shell.join(events, int(events.rows["at"][-1])))
        examples = Examples.merged([*parts, shell.join(NO_EVENTS, shell.clock, quiet_ms=NEVER)])
    steps = examples.steps
    steps["serial"] |= steps["user"] % PARTITIONS << SERIAL_BITS
    return shell.catalogue, examples


@contextmanager
def led_by(leader, trainers, catalogue, goes_on=lambda: True):
    """The followers, which share the leader's work meanwhile."""
    followers = [Follower(leader.bundle.settings, catalogue) for _ in range(trainers - 1)]
    meeting = Meeting(leader.terms(), HOST, trainers, PATIENCE_S)

    def follow(follower):
        with closing(Ticket(meeting.invitation, PATIENCE_S).join(HOST)) as group:
            follower.follow(group, goes_on)

    with ThreadPoolExecutor() as pool:
        following = [pool.submit(follow, follower) for follower in followers]
        try:
            leader.lead(meeting.begin(), PARTITIONS)
            yield followers
            leader.dismiss()
        finally:
            leader.hang_up()
    for one in following:
        one.result()
