"""Whether the topic called `actions` is the deployment's own, and may be read.

A deployment can do without it, and a team may well have another topic of that name.
"""

from contextlib import closing, suppress
from itertools import islice

import msgspec
from kafka import KafkaAdminClient

from freshrank.config import Settings
from freshrank.messages import Action
from freshrank.streams.kafka.admin import counts_of, describe_configs, is_allowed
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.configs import was_made_by_freshrank

_SAMPLE = 200  # records


def is_ours(settings: Settings, admin: KafkaAdminClient, name: str) -> bool | None:
    """It is if freshrank made it or has read it, or if it holds an action, and it is not if it
    holds only other records. None if nothing tells."""
    from freshrank.streams.topics.control import read_control  # slow to load, and seldom needed

    if any(map(was_made_by_freshrank, describe_configs(admin, [name]))):
        return True
    with closing(read(settings, name)) as records:
        verdicts = [_is_action(record.value) for record in islice(records, _SAMPLE)]
    if any(verdicts):
        return True
    control = Topics.under(settings.prefix).control
    if counts_of(admin, [control]):
        if not is_allowed(admin, control, "READ"):
            return None
        if any(topic == name for topic, _ in read_control(settings).progress()):
            return True
    return False if verdicts else None


def _is_action(value: bytes | None) -> bool:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        msgspec.json.decode(value or b"", type=Action)
        return True
    return False
