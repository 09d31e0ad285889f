"""`freshrank pause`, `resume`, `rollback`, `promote` and `forget`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from freshrank.cli import options
from freshrank.cli.output import printable
from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.messages import MAX_ID_LENGTH

if TYPE_CHECKING:
    from freshrank.streams.topics.trainer_report import CheckpointName

_UNCONFIRMED = "No {} has confirmed it yet. The order is in Kafka, and holds for the next one."


def pause(kafka: options.Kafka = None, prefix: options.Prefix = None) -> None:
    """Stop learning. Examples wait, and the workers go on scoring."""
    from freshrank.streams.admin.commands import set_paused

    confirmed = set_paused(load_settings(kafka=kafka, prefix=prefix), True)
    print("Learning is paused." if confirmed else _UNCONFIRMED.format("trainer"))


def resume(kafka: options.Kafka = None, prefix: options.Prefix = None) -> None:
    """Learn again, beginning with the examples that waited."""
    from freshrank.streams.admin.commands import set_paused

    confirmed = set_paused(load_settings(kafka=kafka, prefix=prefix), False)
    print("Learning goes on." if confirmed else _UNCONFIRMED.format("trainer"))


def rollback(
    version: Annotated[
        int | None, Argument(help="A kept version. [default: the newest before this one]")
    ] = None,
    show: Annotated[bool, Option("--list", help="Only list the kept versions.")] = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
) -> None:
    """Return the weights to a kept version. What was learned since counts as skipped."""
    from freshrank.streams.admin.commands import kept_versions, roll_back

    settings = load_settings(kafka=kafka, prefix=prefix)
    if show:
        print("\n".join(map(_describe, kept_versions(settings))) or "No version is kept yet.")
    else:
        print(f"Rolled back to {_describe(roll_back(settings, version))}.")


def promote(
    arm: Annotated[str | None, Argument(help="Its NAME in [arms.NAME], or control.")] = None,
    undo: Annotated[bool, Option("--undo", help="Return the users to the arms' shares.")] = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
) -> None:
    """Give all users to one arm. The others go on learning, so that it can be undone."""
    from freshrank.streams.admin.commands import promote as give_users

    if undo == (arm is not None):
        raise FreshrankError("give either the name of an arm or --undo")
    report = give_users(load_settings(kafka=kafka, prefix=prefix), arm)
    done = "The promotion is undone" if undo else f"Arm {arm} is promoted"
    print(f"{done}, as of version {report.version}. Users: {report.assignment.describe()}.")


def forget(
    user: Annotated[str, Argument(help="The user's id.")],
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
) -> None:
    """Erase a user from the state, the changelog, and the users and scores topics.

    The old bytes leave the workers' disks within hours, and those topics within ten days.
    """
    from freshrank.streams.admin.commands import forget as erase

    if not 0 < len(user) <= MAX_ID_LENGTH:
        raise FreshrankError(f"a user's id has 1 to {MAX_ID_LENGTH} characters")
    confirmed = erase(load_settings(kafka=kafka, prefix=prefix), user)
    print(f"Forgot {printable(user)}." if confirmed else _UNCONFIRMED.format("worker"))


def _describe(name: "CheckpointName") -> str:
    when = datetime.fromtimestamp(name.written_ms / 1000, UTC)
    return f"version {name.version} of {when:%F %T} UTC, {name.impressions:,} impressions learned"
