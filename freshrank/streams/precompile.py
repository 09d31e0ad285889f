"""Runs each kernel once. Numba takes a while on a new install, and no list may wait for that."""

import tempfile
from pathlib import Path

import numpy as np

from freshrank.config import Settings
from freshrank.config.lists import Rules
from freshrank.core.joining.merge import Merge
from freshrank.core.serving.eligibility import EligibleItems
from freshrank.core.sharing.merges import counted
from freshrank.core.sharing.rows import Change, SharedRows
from freshrank.core.sharing.rules import Rule, When
from freshrank.core.training.drift import Drift
from freshrank.embedded.inbox import as_events
from freshrank.embedded.shell import Embedded
from freshrank.kernels.diff import diff
from freshrank.kernels.key_index import KeyIndex
from freshrank.messages import Action, Candidate, Feedback, Impression, ItemUpdate
from freshrank.models.engines.devices import resolve_device
from freshrank.models.features.counters import Counters
from freshrank.models.linear.blocks import blocks_of
from freshrank.schema.events import ACTION, CLICK, IMPRESSION
from freshrank.schema.queries import FindSimilar, Rank
from freshrank.streams.kafka.batch_partitioning import partitions_of


def compile_kernels(settings: Settings) -> None:
    """A team's own sources are left out: they bring no kernels, and must meet no made-up user.

    So are the rules, which would leave the made-up lists empty. Arms are shadows here, since
    one could take the made-up user, and then rank nothing for them.
    """
    shadows = {name: arm.model_copy(update={"share": 0}) for name, arm in settings.arms.items()}
    settings = settings.model_copy(update={"arms": shadows})
    for device in devices_in_use(settings):
        changes = {"device": device, "candidate_sources": {}, "attributes": {"_emb": "vector"}}
        _exercise(settings.model_copy(update=changes | {"lists": Rules()}))
    if settings.role != "worker":
        Drift(settings.heads)  # imports River, so that a standby need not as it takes over


def devices_in_use(settings: Settings) -> set[str]:
    """Workers score on the CPU, and leave a GPU's memory to the trainer."""
    if settings.role == "worker" or (settings.model == "ftrl" and not settings.learned_retrieval):
        return {"cpu"}
    training = resolve_device(settings.device).type
    return {training} if settings.role == "trainer" else {"cpu", training}


def _exercise(settings: Settings) -> None:
    shown = as_events(
        IMPRESSION, [Impression("user", ["a", "b", "a", "c", Candidate("c", {"score": 0.5})], ts=0)]
    )
    clicked = as_events(CLICK, [Feedback("user", "a", ts=1), Feedback("user", "b", ts=2)])
    undone = as_events(ACTION, [Action("click", "user", "b", undo=True, ts=3)])
    merge = Merge([IMPRESSION], 0, settings.horizon, 0)
    merge.add(IMPRESSION, shown, at_end=True, now=0)
    merge.waiting_from(shown.rows["user"].copy())
    partitions_of([b"user"], 1)
    diff(b"old", b"new")
    _merge_rows(settings)
    KeyIndex().add(np.arange(2))  # it grows, as an index does only under load
    with tempfile.TemporaryDirectory() as scratch, Embedded(settings, Path(scratch)) as engine:
        engine.update_items(ItemUpdate(name, {"_emb": [1, n]}) for n, name in enumerate("abc"))
        engine.update_items([ItemUpdate("d"), ItemUpdate("d", removed=True)])
        engine.merge_and_apply([merge.release(), clicked, undone], clock=3)
        engine.drain()
        engine.rank(["user"])
        eligible = EligibleItems(engine.trainer.bundle.items, engine.catalogue)
        eligible.catch_up()
        eligible.draw(np.arange(2))  # as a list does only now and then
        engine.answer(Rank("user", ["a", "c"], {}), explain=True)
        engine.answer(FindSimilar("a"))
        for removed in "b", "c":  # the lists are made, and then mended
            engine.update_items([ItemUpdate(removed, removed=True)])
            for surface in settings.published_surfaces:
                engine.published("user", surface)
                engine.published("nobody", surface)


def _merge_rows(settings: Settings) -> None:
    """As if two trainers had changed one row."""
    for block in blocks_of(settings.heads):
        table = Counters(1, block).table
        change = Change(np.arange(1), [table.values[:1]])
        shared = SharedRows({"counters": table}, Rule(When.EACH_ROUND, counted))
        shared.changes()
        shared.merge([change, change])
