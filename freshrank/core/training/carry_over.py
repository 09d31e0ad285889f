"""Carries a stored trainer over to changed settings, keeping all that still has a meaning.

Each part of the model comes from the newest stored state that fits it, or else begins anew. The
counts, the open impressions and the guards always come from the newest state.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache

import numpy as np

from freshrank.core.fingerprint import (
    Fingerprint,
    Part,
    check_rollback,
    differences,
    heads_of,
    is_custom,
    is_same_input,
    parts_of,
    settings_for,
)
from freshrank.core.training import arm_carry_over
from freshrank.core.training.progress import Tally
from freshrank.core.training.stored import Earlier, Stored, last_readable, learned_by
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables
from freshrank.kernels.columns import unflatten
from freshrank.kernels.tables import Snapshot
from freshrank.schema.features import Batch
from freshrank.schema.heads import Head, Heads
from freshrank.state.items.stats import Items

WARM_UP = 20_000  # impressions that a new part learns, at most, before it replaces a served one
_SHORT_WARM_UP = 2000  # after a custom ranker, which a restarted worker may be unable to serve
_RATES = "model.wide_rates.values"


def restore(trainer: Trainer, newest: Stored, earlier: Sequence[Earlier] = ()) -> list[str]:
    """Load a trainer that has learned nothing, and say what the change of settings has cost.

    `earlier` has the oldest first.
    """
    earlier = [one._replace(read=cache(one.read)) for one in earlier]
    newest, earlier, of_arms = arm_carry_over.rearrange(trainer, newest, earlier)
    bundle, tally, now = trainer.bundle, newest.tally, trainer.bundle.fingerprint
    sources = {part: _source(part, now, newest, earlier) for part in parts_of(now)}
    notices = [*of_arms, *_of_parts(sources, newest, now)]
    has_same_rows = sources[Part.RANKER] is newest and is_same_input(newest.fingerprint, now)

    def is_carried(name: str) -> bool:
        if name.startswith(("open.", "recent.")):
            return has_same_rows
        return not any(part.owns(name) for part in Part)

    rows = trainer.snapshot() | {name: raw for name, raw in newest.rows.items() if is_carried(name)}
    for part, source in sources.items():
        if source:
            rows |= rows_of(part, source)
        if source is not newest:
            known = learned_by(part, source.tally) if source else 0
            tally.began_at[part.value] = tally.learned.impressions - known
    if ranker := sources[Part.RANKER]:
        returning = _returning_kinds(ranker, now, earlier)
        notices += _of_kinds(heads_of(ranker.fingerprint), heads_of(now), returning)
        for own in returning.values():
            rows |= own
    trainer.restore(rows, tally)
    bundle.version, bundle.assignment = newest.version, trainer.roster.assignment
    if control := trainer.roster.rankers.get(trainer.arms.control):
        control.learned = learned_by(Part.RANKER, tally)

    if items := sources[Part.ITEMS]:
        then = items.fingerprint
        bundle.items.convert(then["frequency_half_life"], then["trending_half_life"])
    if items is not newest:
        before = Items(settings_for(newest.fingerprint, bundle.settings))
        tables.load(tables.prefixed("items", before.tables()), newest.rows, whole=True)
        bundle.items.replace(before)
    if (unirec := sources.get(Part.UNIREC)) and unirec is not items:
        bundle.reset_moved_items(unirec.rows)
    if not has_same_rows and "open.serial" in newest.rows:
        _reopen(trainer, newest)
    return notices


def roll_back(trainer: Trainer, target: Stored) -> list[str]:
    """Take the weights of an earlier state, and say which arms had none.

    A UniRec model that no longer fits stays as it is.
    """
    bundle, tally, now = trainer.bundle, trainer.tally, trainer.bundle.fingerprint
    check_rollback(target.fingerprint, now)
    rows = dict(target.rows)
    if differences(Part.UNIREC, target.fingerprint, now):
        trainer.flush()
        own = bundle.tables().items()
        rows |= tables.snapshot({name: table for name, table in own if not Part.RANKER.owns(name)})
    trainer.roll_back(rows, target.tally.learned)
    tally.log_loss, tally.began_at = target.tally.log_loss, target.tally.began_at
    return arm_carry_over.roll_back(trainer, target)


def rows_of(part: Part, stored: Stored) -> Snapshot:
    return {name: raw for name, raw in stored.rows.items() if part.owns(name)}


def warm_up_left(tally: Tally, now: Fingerprint, served: Fingerprint) -> int:
    """How many more impressions the model must learn before it may replace the served one."""
    most = _SHORT_WARM_UP if is_custom(served) else WARM_UP
    left = [
        min(most, tally.began_at.get(part, 0) // 2) - learned_by(part, tally)
        for part in replaced_parts(served, now)
    ]
    return max([0, *left])


def replaced_parts(served: Fingerprint, now: Fingerprint) -> list[Part]:
    """Those without which a list is poor. An untrained UniRec model only adds popular items."""
    return [part for part in (Part.RANKER, Part.ITEMS) if differences(part, served, now)]


def _source(
    part: Part, now: Fingerprint, newest: Stored, earlier: Sequence[Earlier]
) -> Stored | None:
    if not differences(part, newest.fingerprint, now):
        return newest
    return last_readable([one for one in earlier if not differences(part, one.fingerprint, now)])


def _returning_kinds(
    ranker: Stored, now: Fingerprint, earlier: Sequence[Earlier]
) -> dict[Head, Snapshot]:
    """The tables of the kinds that this ranker lacks, and an earlier state of it had."""
    fitting = [one for one in earlier if not differences(Part.RANKER, one.fingerprint, now)]
    found = {}
    for head in set(heads_of(now)) - set(heads_of(ranker.fingerprint)):
        then = last_readable([one for one in fitting if head in heads_of(one.fingerprint)])
        # FTRL's sums mean other weights under other rates.
        if then and np.array_equal(then.rows.get(_RATES, ()), ranker.rows.get(_RATES, ())):
            own = rows_of(Part.RANKER, then).items()
            found[head] = {name: raw for name, raw in own if head.column in name.split(".")}
    return found


def _of_parts(
    sources: dict[Part, Stored | None], newest: Stored, now: Fingerprint
) -> Iterator[str]:
    for part, source in sources.items():
        cause = differences(part, newest.fingerprint, now)
        if source is None:
            yield (
                f"Beginning anew: the {part}, because {cause}. Users' state, the counts and the "
                "rest of the model are kept. To undo this, change that back."
            )
        elif cause:
            known = learned_by(part, source.tally)
            yield f"Brought back: the {part} of {known:,} impressions, because {cause}."
    if Part.UNIREC in parts_of(newest.fingerprint) and Part.UNIREC not in sources:
        yield f"Set aside: the {Part.UNIREC}, because learned_retrieval is now false."


def _of_kinds(then: Heads, now: Heads, returning: Collection[Head]) -> Iterator[str]:
    changes = {
        "Beginning anew": set(now) - {*then, *returning},
        "Brought back": returning,
        "Set aside": set(then) - set(now),
    }
    for change, heads in changes.items():
        if names := ", ".join(sorted(head.name for head in heads)):
            yield f"{change}: the prediction of {names}, because [feedback] has changed."


def _reopen(trainer: Trainer, stored: Stored) -> None:
    """What another ranker logged about the open impressions is of no use to this one."""
    batch = unflatten(stored.rows, "open.batch", Batch.blank(0, stored.fingerprint["history"]))
    views = batch.views.with_history(trainer.bundle.settings.history)
    serials, says = stored.rows["open.serial"].view(np.int64), stored.rows["open.say"].view(np.int8)
    added = set(trainer.bundle.settings.heads) - set(heads_of(stored.fingerprint))
    trainer.open_anew(serials, batch._replace(views=views), says, added, stored.rows)
