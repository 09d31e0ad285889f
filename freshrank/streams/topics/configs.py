"""The retention, compaction and size limits that each topic should have."""

from collections.abc import Iterable

from freshrank.messages import DAY_MS
from freshrank.streams.kafka.admin import TopicConfig
from freshrank.streams.kafka.limits import MAX_INTERNAL_BYTES
from freshrank.streams.kafka.names import Topics

Configs = dict[str, object]

_MIB = 1024 * 1024
_MINUTE_MS = 60_000
_HOUR_MS = 60 * _MINUTE_MS

# A local store that is older than this may have missed deletions, and must be rebuilt.
TOMBSTONE_RETENTION_MS = 7 * DAY_MS
# Kafka's cleaner leaves a record that has been replaced or erased for at most this long.
COMPACTION_LAG_MS = DAY_MS
# Kafka never compacts or deletes the open segment, and by default that takes 1 GiB or a week.
SEGMENTS: Configs = {"segment.bytes": 64 * _MIB, "segment.ms": _HOUR_MS}
# Some managed services allow no other settings.
ESSENTIAL = "cleanup.policy", "retention.ms", "retention.bytes", "max.message.bytes"


def configs_of(
    topics: Topics, surfaces: Iterable[str] = (), *, maps_items: bool = False
) -> dict[str, Configs]:
    compacted = SEGMENTS | {"cleanup.policy": "compact"}
    # Compaction alone would keep a key for every user and item there has ever been.
    fading = SEGMENTS | {"cleanup.policy": "compact,delete", "retention.ms": 30 * DAY_MS}
    large = {"max.message.bytes": MAX_INTERNAL_BYTES}
    # The trainer trims these two, since only it knows what a restart still needs.
    kept = (
        SEGMENTS | large | {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
    )
    is_copy = topics.clicks == topics.rekeyed().clicks
    events = SEGMENTS | {"retention.ms": 7 * DAY_MS} if is_copy else {}
    # A tombstone is a removal, which a restarted process must still see. But commit markers last
    # as long as tombstones, and re-keying leaves many; it writes its removals as records.
    removals = {"delete.retention.ms": _HOUR_MS if maps_items else 365 * DAY_MS}
    return {
        topics.impressions: events,
        topics.clicks: events,
        topics.dislikes: events,
        topics.actions: events or SEGMENTS,  # which tell it from a team's topic of that name
        topics.dead_letters: {},
        topics.items: compacted | removals,
        topics.users: compacted | _erasing(TOMBSTONE_RETENTION_MS),
        **dict.fromkeys(
            [topics.scores, *map(topics.scores_of, surfaces)], fading | _erasing(DAY_MS)
        ),
        topics.default_scores: compacted,
        topics.item_stats: fading,
        topics.examples: kept,
        topics.models: kept,
        topics.changelog: compacted | large | _erasing(TOMBSTONE_RETENTION_MS),
        topics.control: compacted | large | _erasing(_HOUR_MS) | {"segment.ms": 10 * _MINUTE_MS},
    }


def was_made_by_freshrank(topic: TopicConfig) -> bool:
    return all(k in topic.explicit and topic.values[k] == str(v) for k, v in SEGMENTS.items())


def _erasing(tombstones_ms: int) -> Configs:
    return {"max.compaction.lag.ms": COMPACTION_LAG_MS, "delete.retention.ms": tombstones_ms}


def replication_configs(replicas: int) -> Configs:
    """A write needs a majority, unless that would leave no broker to spare."""
    return {"min.insync.replicas": replicas // 2 + 1} if replicas >= 3 else {}
