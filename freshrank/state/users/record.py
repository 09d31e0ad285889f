"""All that is known about one user, as one self-contained run of 64-bit words.

A record is a head followed by its sections. Kernels unpack one record at a time into a `User`,
whose sections have room to grow up to their caps.
"""

import threading
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import copy, inlined
from freshrank.schema.events import BEGINNING, MAX_TOKENS, NEVER
from freshrank.schema.examples import BUILT_IN_LABELS
from freshrank.schema.features import EXPOSURE
from freshrank.schema.formats import USERS

# A view shows up to 51 entries. The spare ones stand in for those that it must not show.
MAX_SEQUENCE = 63  # a bit for each fits one word
MAX_JOURNAL = 8192
MAX_CONTEXTS = 32_768  # tokens, over all the impressions in the journal
MAX_BLOCKED = 10_000
MAX_FEATURES = 32_768  # tokens, over all the impressions in the journal
# So many of the latest are always remembered. Beyond the spare room, the oldest go all at once.
REMEMBERED_ITEMS, REMEMBERED_CLICKS, SPARE_SIGHTINGS = 2048, 4096, 256

# Sections 0 to 2 are the click, dislike and unclick sequences.
JOURNAL, CONTEXTS, BLOCKED, SHOWN, CLICKED, NOTES, FEATURES, ATTRIBUTES, SECTIONS = range(3, 12)

HEAD = np.dtype(
    [
        ("format", "<i8"),  # the version, negated: no user's key is negative
        ("user", "<i8"),
        ("as_of", "<i8"),  # the newest event
        ("last_shown", "<i8"),
        ("forgotten", "<i8"),  # the newest event with an id that has left the journal
        ("due", "<i8"),  # the clock time at which a window closes or waiting feedback gives up
        ("outcomes", "<i8", (BUILT_IN_LABELS,)),  # a bit for each closed window, the newest lowest
        ("closed", "<i8"),
        ("open", "<i8"),
        ("variance", "<f8"),
        ("classes", "<i8"),  # a bit for each click, the newest lowest: uniform after it, or not
        ("cut_bin", "<i8"),  # where the user was counted in the variance histogram, or -1
        ("cut_epoch", "<i8"),  # and when
        ("latest_context", "<i8"),  # how many tokens at the end of CONTEXTS
        ("contexts_dropped", "<i8"),  # how many tokens have left its front
        ("sizes", "<i8", (SECTIONS,)),  # in each section's own unit
    ]
)

SEQUENCE_ENTRY = np.dtype([("item", "<i8"), ("ts", "<i8")])
# When an item was last disliked. If that has been undone, it has `~item` and the undo's time.
BLOCK_ENTRY = SEQUENCE_ENTRY
# Showings or a click of an item. The stamp has the time, above so many bits that count them.
SIGHTING, COUNT_BITS = np.dtype([("item", "<i8"), ("stamp", "<i8")]), 16
# What an impression was shown with. Its `tokens` follow the last note's in FEATURES.
NOTE = np.dtype([("serial", "<i8"), *EXPOSURE.descr, ("tokens", "<i4")])

# The journal holds the user's recent events, to join feedback and to recognise resends.
ENTRY = np.dtype(
    [
        ("ts", "<i8"),
        ("at", "<i8"),
        ("item", "<i8"),
        ("id", "<i8"),
        ("link", "<i8"),  # an impression's serial; for feedback not yet JOINED, the id it names
        ("number", "<u4"),  # how many impressions closed before this one; an ACTION's `Head.key`
        ("value", "<f4"),  # what feedback adds to its label
        ("position", "<i4"),
        ("context_start", "<u4"),  # counts the dropped tokens too, and wraps around
        ("context_size", "<i2"),
        ("kind", "<i1"),
        ("flags", "<i1"),
        ("pending", "<i1"),  # an open window, or feedback that waits for its impression
        ("stale", "<i1"),  # feedback whose only impression so far is beyond the horizon, or
        # an impression that has outlived one of its actions, and so can take no more
        ("labels", "<i1", (BUILT_IN_LABELS,)),
    ]
)
# The flags of feedback.
UNDO, JOINED, UNDONE, EARLY = 1, 2, 4, 8  # EARLY: it stands before the impression that it JOINED

_FORMAT_WORD = -USERS.version
HEAD_WORDS, ENTRY_WORDS = HEAD.itemsize // 8, ENTRY.itemsize // 8
_TOKEN = np.dtype("<i8")
_LAYOUT = [  # each section's unit, and its cap
    *[(SEQUENCE_ENTRY, MAX_SEQUENCE)] * 3,
    (ENTRY, MAX_JOURNAL),
    (_TOKEN, MAX_CONTEXTS),
    (BLOCK_ENTRY, MAX_BLOCKED),
    (SIGHTING, REMEMBERED_ITEMS + SPARE_SIGHTINGS),
    (SIGHTING, REMEMBERED_CLICKS + SPARE_SIGHTINGS),
    (NOTE, MAX_JOURNAL),
    (_TOKEN, MAX_FEATURES),
    (_TOKEN, MAX_TOKENS),
]
_UNIT_WORDS, _CAPS = np.array([(unit.itemsize // 8, cap) for unit, cap in _LAYOUT]).T.copy()
_STARTS = HEAD_WORDS + np.cumsum([0, *_CAPS * _UNIT_WORDS])


class User(NamedTuple):
    """One user's record, unpacked: typed views of the same `words`."""

    words: Array
    head: Array  # one HEAD
    sequences: Array  # [3, MAX_SEQUENCE] SEQUENCE_ENTRY, the oldest first
    journal: Array  # [MAX_JOURNAL] ENTRY
    contexts: Array  # [MAX_CONTEXTS] tokens
    blocked: Array  # [MAX_BLOCKED] BLOCK_ENTRY, the oldest first
    shown: Array  # SIGHTING, as `sightings` keeps them
    clicked: Array  # the same, one for each click
    notes: Array  # [MAX_JOURNAL] NOTE, in the journal's order
    features: Array  # [MAX_FEATURES] tokens
    attributes: Array  # [MAX_TOKENS] tokens
    settled: Array  # one number, not stored: so many entries lead the journal and are not pending

    @staticmethod
    def blank() -> "User":
        words = np.empty(_STARTS[-1], np.int64)
        recent = words[HEAD_WORDS : _STARTS[JOURNAL]].view(SEQUENCE_ENTRY).reshape(3, MAX_SEQUENCE)
        rest = [
            words[_STARTS[section] : _STARTS[section + 1]].view(_LAYOUT[section][0])
            for section in range(JOURNAL, SECTIONS)
        ]
        head, settled = words[:HEAD_WORDS].view(HEAD), np.zeros(1, np.int64)
        return User._make([words, head, recent, *rest, settled])


class _Scratch(threading.local):
    """Room for each thread's kernels to unpack into."""

    def __init__(self) -> None:
        self.user = User.blank()


SCRATCH = _Scratch()


@inlined
def unpack(record: Array, key: int, user: User) -> None:
    """An empty record is a user who has never been seen."""
    user.settled[0] = 0
    if len(record) == 0:
        user.words[:HEAD_WORDS] = 0
        head = user.head[0]
        head.user, head.due, head.variance, head.cut_bin = key, NEVER, -1.0, -1
        head.format = _FORMAT_WORD
        head.as_of = head.last_shown = head.forgotten = BEGINNING
        return
    at = copy(record, 0, user.words, 0, HEAD_WORDS)
    for section in range(SECTIONS):
        size = user.head[0].sizes[section] * _UNIT_WORDS[section]
        if size:
            at += copy(record, at, user.words, _STARTS[section], size)


@inlined
def packed_size(user: User) -> int:
    size = HEAD_WORDS
    for section in range(SECTIONS):
        size += user.head[0].sizes[section] * _UNIT_WORDS[section]
    return size


@inlined
def pack(user: User, out: Array, at: int) -> None:
    at += copy(user.words, 0, out, at, HEAD_WORDS)
    for section in range(SECTIONS):
        size = user.head[0].sizes[section] * _UNIT_WORDS[section]
        if size:
            at += copy(user.words, _STARTS[section], out, at, size)


def journal_of(record: Array) -> Array:
    if not len(record):
        return np.zeros(0, ENTRY)
    words = record[:HEAD_WORDS].view(HEAD)["sizes"][0] * _UNIT_WORDS
    start = HEAD_WORDS + words[:JOURNAL].sum()
    return record[start : start + words[JOURNAL]].view(ENTRY)


def heads_of(records: Ragged) -> Array:
    return records.values[_head_words(records)].view(HEAD)


def write_heads(records: Ragged, heads: Array) -> None:
    records.values[_head_words(records)] = heads.view(np.int64)


def _head_words(records: Ragged) -> Array:
    return (records.starts[:-1, None] + np.arange(HEAD_WORDS)).ravel()
