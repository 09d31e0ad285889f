"""Unruly streams, cut anywhere and interrupted by restarts, give what the slow reference gives."""

import tempfile
from contextlib import closing
from itertools import groupby
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.kernels.columns import concat
from freshrank.messages import Action, Candidate, Impression
from freshrank.schema.event_batches import to_events
from freshrank.schema.events import ACTION, IMPRESSION, NEVER, NO_EVENTS, kind_and_key, tokens_of
from freshrank.schema.examples import Step
from freshrank.schema.heads import heads_with
from tests.driver import Feed
from tests.state.reference import Message, Reference

WINDOW_S, HORIZON_S = 4, 20
SHARE = 0.5731  # no count of users lands exactly on the cut
KINDS = {"like": {}, "watch_ms": {"value": True}}
HEADS = CLICK, DISLIKE, LIKE, WATCH = heads_with({"like": False, "watch_ms": True})
REACTIONS = [[], [CLICK], [CLICK], [DISLIKE], [CLICK, DISLIKE, CLICK]]
ACTIONS = [[], [LIKE], [WATCH], [WATCH, WATCH, LIKE, WATCH, LIKE], [DISLIKE, DISLIKE]]


def unruly_stream(random: Random, size: int, users: int, items: int, mess: float) -> list[Message]:
    """Whole seconds make ties common; `mess` is the share of late events, resends and orphans."""
    messages, now = [], 100

    def send(ts, user, shown, names=None, head=None, undo=False):
        kind = kind_and_key(head)[0] if head else IMPRESSION
        value = random.choice([0, 250, 1000, 8100]) if head == WATCH and not undo else None
        own_id = None if random.random() < 0.3 else f"e{len(messages)}"
        scores = tuple(random.choice([None, None, random.random()]) for _ in shown)
        for _ in range(1 + (random.random() < mess)):
            delay = random.choice([1, 3, 10, 60]) if random.random() < mess else 0
            message = Message(1000 * (ts + delay), kind, 1000 * ts, user, shown, own_id, names)
            messages.append(message._replace(head=head, value=value, undo=undo, scores=scores))
        return own_id

    for _ in range(size):
        now += random.choice([0, 0, 0, 1, 1, 2, 4, 4, 30])
        user = f"user-{random.randrange(users)}"
        slate = tuple(f"item-{random.randrange(items)}" for _ in range(random.choice([1, 1, 3])))
        shown_id = "lost" if random.random() < mess / 2 else send(now, user, slate)
        heads = random.choice(REACTIONS) + random.choice(ACTIONS)
        undone = [(head, True) for head in heads if random.random() < 0.3]
        for head, undo in [(head, False) for head in heads] + undone:
            after = random.choice([-21, -5, -4, 0, 0, 1, 1, 2, 4, 5, 12, 20, 21, 50])
            send(
                now + after,
                user,
                (random.choice(slate),),
                random.choice([shown_id, None]),
                head,
                undo,
            )
    return sorted(messages, key=lambda message: (message.at, message.kind))


def as_rows(message: Message):
    user, items, ts = message.user, list(message.items), message.ts
    if message.kind == IMPRESSION:
        scored = zip(items, message.scores, strict=True)
        entries = [item if x is None else Candidate(item, {"score": x}) for item, x in scored]
        kind, sent = IMPRESSION, Impression(user, entries, ts=ts, id=message.id)
    else:
        fields = message.value, message.undo, ts, message.id, message.names
        kind, sent = ACTION, Action(message.head.name, user, items[0], *fields)
    events = to_events(kind, [sent], [0], [NEVER >> 1], HEADS)
    events.rows["at"] = message.at
    return events


def run(feed: Feed, stream: list[Message], random: Random, cuts: float) -> None:
    batch = [NO_EVENTS]
    for at, instant in groupby(stream, key=lambda message: message.at):
        batch += map(as_rows, instant)
        if random.random() < cuts:
            feed.apply(concat(batch), at)
            batch = [NO_EVENTS]
            if random.random() < 0.05:
                feed.crash_and_restore()
    feed.apply(concat(batch), stream[-1].at + 1000 * HORIZON_S)


def check(stream: list[Message], random: Random, cuts: float) -> Reference:
    reference = Reference(1000 * WINDOW_S, 1000 * HORIZON_S, SHARE, history=50)
    for number, message in enumerate(stream):
        reference.take(message, stream[number + 1 :])
    reference.pass_time(float("inf"))

    timing = {"window": f"{WINDOW_S}s", "horizon": f"{HORIZON_S}s"}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(
            Feed(Path(folder), **timing, uniform_share=SHARE, history=50, feedback=KINDS)
        ) as feed,
    ):
        run(feed, stream, random, cuts)
        steps, skipped = feed.steps(), feed.skipped()
        progress = feed.partition.progress
        for name, user in reference.users.items():
            clicked = {item for item, times in user.clicked.items() if times}
            assert feed.excluded(name) == user.blocked | clicked
            now = feed.now(name).facts["ts"]
            seen = {item: user.exposure(item, now) for item in {*user.shown, *user.clicked}}
            assert feed.seen(name) == {item: x for item, x in seen.items() if x != (0, -1, -1)}

    rows = concat([examples.steps for examples in feed.examples])
    changes = rows[["head", "change", "total", "undo"]].tolist()
    told = [
        (s.at, s.kind, s.serial, s.item, s.labels, *c) for s, c in zip(steps, changes, strict=True)
    ]
    assert told == sorted(reference.steps, key=lambda step: step[:3])
    assert skipped == +reference.skipped
    assert (progress.joined, progress.unjoined) == (reference.joined, reference.unjoined)
    assert reference.unjoined.total() == skipped["no_impression"]
    for step in steps:
        if step.kind in (Step.SHOWN, Step.CORRECTED):
            exposure, score = reference.shown_with[step.serial]
            assert step.exposure == exposure
            assert step.features == tokens_of("candidate", {"score": score})
        if step.kind in (Step.SHOWN, Step.CLICKED):
            (sequences, variance, uniform), view = reference.views[step.serial], step.view
            assert [view.clicks, view.dislikes, view.unclicks] == sequences
            assert view.facts["variance"] == pytest.approx(variance, rel=1e-6)
            assert view.facts["uniform"] == uniform

    # An undo in an open window stands for two events: its click or dislike is in no label.
    unlabelled = (rows["kind"] != Step.CORRECTED) & rows["undo"] & (rows["head"] == 0)
    learned = sum(rows["kind"] == Step.CLOSED) + abs(rows["labels"]).sum() + sum(unlabelled)
    learned += sum(rows["head"] != 0)
    assert learned + skipped.total() == sum(len(message.items) for message in stream)
    return reference


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    size=st.integers(8, 70),
    users=st.integers(1, 4),
    items=st.integers(1, 6),
    mess=st.sampled_from([0, 0.1, 0.4]),
    cuts=st.sampled_from([0, 0.2, 1]),
)
def test_short_streams_match_the_reference_and_every_event_counts_once(
    seed, size, users, items, mess, cuts
):
    random = Random(seed)
    check(unruly_stream(random, size, users, items, mess), random, cuts)


@pytest.mark.parametrize(("users", "cuts"), [(3, 0.2), (12, 0), (12, 0.1), (60, 0.02)])
def test_streams_that_fill_the_sequences_and_age_the_histogram_match_too(users, cuts):
    random = Random(users)
    reference = check(unruly_stream(random, 900, users, 10, mess=0.15), random, cuts)
    assert len(+reference.skipped) == 6 and len(reference.unjoined) >= 2
    assert {uniform for *_, uniform in reference.views.values()} == {False, True}
