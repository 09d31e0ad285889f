"""The retention, compaction and size limits that each topic is created with."""

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING

from freshrank.messages import DAY_MS

if TYPE_CHECKING:
    from freshrank.streams.topics import Topics

_MIB = 1024 * 1024
_MINUTE_MS = 60_000

# A local store that is older than this may have missed deletions, and must be rebuilt.
TOMBSTONE_RETENTION_MS = 7 * DAY_MS
# The largest record batch on `examples`, `models`, the changelog and `control`.
MAX_INTERNAL_BYTES = 8 * _MIB


def configs_of(topics: "Topics") -> dict[str, dict[str, object]]:
    # Kafka never compacts or deletes the open segment, and by default that takes 1 GiB or a week.
    segments: dict[str, object] = {"segment.bytes": 64 * _MIB, "segment.ms": 60 * _MINUTE_MS}
    compacted = segments | {"cleanup.policy": "compact"}
    # Compaction alone would keep a key for every user and item there has ever been.
    fading = segments | {"cleanup.policy": "compact,delete", "retention.ms": 30 * DAY_MS}
    # These mean a removed item or a user to forget, which a restarted process must still see.
    lasting_tombstones = {"delete.retention.ms": 365 * DAY_MS}
    large = {"max.message.bytes": MAX_INTERNAL_BYTES}
    # The trainer trims these two, since only it knows what a restart still needs.
    kept = (
        segments | large | {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
    )
    return {
        topics.impressions: {},
        topics.clicks: {},
        topics.dislikes: {},
        topics.dead_letters: {},
        topics.items: compacted | lasting_tombstones,
        topics.users: compacted | lasting_tombstones,
        topics.scores: fading,
        topics.item_stats: fading,
        topics.examples: kept,
        topics.models: kept,
        topics.changelog: compacted | large | {"delete.retention.ms": TOMBSTONE_RETENTION_MS},
        topics.control: compacted | large | {"segment.ms": 10 * _MINUTE_MS},
    }


def alter_command(topic: str, configs: Mapping[str, object]) -> str:
    """What an operator would run to give a topic these settings."""
    values = {key: f"[{value}]" if "," in str(value) else value for key, value in configs.items()}
    return (
        f"kafka-configs.sh --bootstrap-server HOST:PORT --alter --topic {topic} --add-config "
        + shlex.quote(",".join(f"{key}={value}" for key, value in values.items()))
    )
