"""Carries stored rankers over to changed arms. A ranker goes with its settings, not with its name.

So a promoted arm whose settings move to the top level becomes the control, with all it has learned.
"""

import copy
from collections.abc import Iterator, Sequence

from freshrank.core.fingerprint import Fingerprint, Part, differences, is_same_input
from freshrank.core.lineup import ARMS, prefix_of
from freshrank.core.training.open_impressions import OWN_PATHS
from freshrank.core.training.roster import ArmRecord, RankerRecord, Roster
from freshrank.core.training.stored import Earlier, Stored, last_readable, learned_by
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables
from freshrank.kernels.tables import Snapshot
from freshrank.schema.assignment import CONTROL_ARM

_SETS_OF_ROWS = "open", "recent.shown"
_UNKNOWN = "unknown"  # the key of a ranker that was stored without arms


class _Rankers:
    """The rankers in one stored state that are of any use."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.roster = stored.roster
        if not self.roster.arms:
            own = RankerRecord(stored.fingerprint, learned_by(Part.RANKER, stored.tally))
            self.roster = Roster({CONTROL_ARM: ArmRecord(_UNKNOWN, 1)}, {_UNKNOWN: own})
        self.control = self.key_of(CONTROL_ARM)

    def key_of(self, arm: str | None) -> str:
        return (self.roster.arms[arm].ranker or "") if arm in self.roster.arms and arm else ""

    def choose(
        self, key: str, names: Sequence[str], now: Fingerprint, spare: Sequence[str] = ()
    ) -> str | None:
        """Which of them a ranker with that key, for the arms with those names, goes on from."""
        wanted = [key] * self.roster.is_warm(key) + [*map(self.key_of, names), key, *spare]
        return next((one for one in wanted if self._fits(one, now)), None)

    def rows(self, key: str, to: str | None, *, with_impressions: bool) -> Snapshot:
        """That ranker's, under the names of the ranker `to`, or with None of the control's."""
        own = None if key == self.control else key
        moves = {f"{prefix_of(own)}model.": f"{prefix_of(to)}model."}
        if with_impressions:
            moves |= dict(zip(_paths(own), _paths(to), strict=True))
        return {
            new + name.removeprefix(old): raw
            for old, new in moves.items()
            for name, raw in self.stored.rows.items()
            if name.startswith(old)
        }

    def with_control(self, key: str) -> Stored:
        """As it would be if that ranker were the control's, and there were no other."""
        stored, ranker = self.stored, self.roster.rankers[key]
        others = ARMS, *(f"{rows}.others." for rows in _SETS_OF_ROWS)
        if key == self.control:
            return stored._replace(rows=_without(stored.rows, others))
        rows = _without(stored.rows, (*others, "model."))
        rows |= self.rows(key, None, with_impressions=True)
        tally = copy.deepcopy(stored.tally)
        # One that may serve users needs no second warm-up.
        missed = 0 if self.roster.is_warm(key) else tally.learned.impressions - ranker.learned
        tally.began_at[Part.RANKER.value] = missed
        return stored._replace(fingerprint=ranker.fingerprint, tally=tally, rows=rows)

    def _fits(self, key: str, now: Fingerprint) -> bool:
        ranker = self.roster.rankers.get(key)
        if not ranker or differences(Part.RANKER, ranker.fingerprint, now):
            return False
        # A version has only the rankers that serve.
        is_here = any(name.startswith(prefix_of(key)) for name in self.stored.rows)
        return key == self.control or (is_here and not ranker.failure)


def rearrange(
    trainer: Trainer, newest: Stored, earlier: Sequence[Earlier]
) -> tuple[Stored, list[Earlier], list[str]]:
    """Fill in a new trainer's roster. Return both states as today's arms would have stored them,
    and what the change has cost."""
    arms, then, now = trainer.arms, _Rankers(newest), trainer.bundle.fingerprint
    trainer.split.resume(newest.roster.assignment)
    warm = [key for key in then.roster.rankers if then.roster.is_warm(key)]
    spare = [then.key_of(then.roster.assignment.promoted), *warm]
    control = then.choose(arms.control, [CONTROL_ARM], now, spare)
    stored, earlier, notices = then.with_control(control or then.control), list(earlier), []
    if control:
        _take_record(trainer, arms.control, then.roster.rankers[control])
        if control != then.control:
            notices.append(
                f"The control goes on with the ranker of {_title(then.roster, control)}."
            )
    elif found := _last_with(arms.control, now, earlier):
        was_an_arm = found.with_control(arms.control)
        earlier.append(Earlier(was_an_arm.fingerprint, lambda: was_an_arm))
    if _has_succeeded(trainer.roster, then, control):
        trainer.split.promote(None)
        notices.append(
            f"The promotion of {then.roster.assignment.promoted} has ended, since the control has "
            "taken its place. The arm that now has its name gets only its share."
        )

    spare, total = [then.control] * (control != then.control), newest.tally.learned.impressions
    for key in arms.others:
        names, own = trainer.roster.names_of(key), trainer.roster.rankers[key]
        if source := then.choose(key, names, own.fingerprint, spare):
            record = then.roster.rankers[source]
            is_same = is_same_input(record.fingerprint, now) and not record.failure
            stored.rows.update(then.rows(source, key, with_impressions=is_same))
            _take_record(trainer, key, record)
        elif found := _last_with(key, own.fingerprint, earlier):
            stored.rows.update(found.rows(key, key, with_impressions=False))
            notices.append(f"Brought back: the ranker of {_title(trainer.roster, key)}.")
        elif total and (last := next(filter(None, map(then.key_of, names)), None)):
            was = then.roster.rankers[last].fingerprint
            cause = differences(Part.RANKER, was, own.fingerprint) or "no sound copy is stored"
            title = _title(trainer.roster, key)
            notices.append(f"Beginning anew: the ranker of {title}, because {cause}.")
        for name in names:
            was_warm = then.key_of(name) == source and not then.roster.arms[name].warm_up_left
            # The control's ranker may have begun anew, and an arm that shared it was never warmed.
            if (not was_warm or source == then.control) and own.learned < total:
                _warm_up(trainer, name, own.learned)
    return stored, earlier, notices


def roll_back(trainer: Trainer, target: Stored) -> list[str]:
    """Take the other rankers' earlier weights. One that had no sound ones then warms up again,
    since it has learned what is being undone."""
    arms, roster, then, notices = trainer.arms, trainer.roster, _Rankers(target), []
    for key in arms.working():
        names, own = roster.names_of(key), roster.rankers.get(key)
        if not own:
            continue
        source = then.choose(key, names, own.fingerprint) if key != arms.control else then.control
        record = then.roster.rankers[source] if source else None
        if key != arms.control:
            if source and record and record.is_sound:
                weights = {name: one for name, one in arms.tables_of(key).items() if one.trained}
                tables.load(weights, then.rows(source, key, with_impressions=False), whole=True)
            else:
                source = record = None
                notices.append(f"That version lacks {_title(roster, key)}, which warms up again.")
            for name in () if source and then.roster.is_warm(source) else names:
                _warm_up(trainer, name, record.learned if record else 0)
        _take_record(trainer, key, record or RankerRecord(own.fingerprint))
        own.held = False
    return notices


def served_rows(trainer: Trainer, key: str, served: Stored) -> Snapshot:
    """What the workers have in that ranker's place, under the control's names. It may be none."""
    then, roster = _Rankers(served), trainer.roster
    spare = [then.key_of(then.roster.assignment.promoted)] * (key == trainer.arms.control)
    source = then.choose(key, roster.names_of(key), roster.rankers[key].fingerprint, spare)
    return then.rows(source, None, with_impressions=False) if source else {}


def _has_succeeded(now: Roster, then: _Rankers, control: str | None) -> bool:
    """Whether the control has become the promoted arm, whose name another arm has taken.

    `control` is the stored ranker with which the control goes on.
    """
    name = then.roster.assignment.promoted
    if not name or name not in now.arms or name not in then.roster.arms:
        return False
    was, top_level = then.roster.arms[name], now.arms[CONTROL_ARM].digest
    has_its_settings = top_level == was.digest != then.roster.arms[CONTROL_ARM].digest
    has_its_ranker = control == was.ranker != then.control
    is_another = now.arms[name].digest not in (was.digest, top_level)
    return is_another and (has_its_settings or has_its_ranker)


def _take_record(trainer: Trainer, key: str, stored: RankerRecord) -> None:
    if own := trainer.roster.rankers.get(key):
        own.learned, own.tally, own.held = stored.learned, copy.deepcopy(stored.tally), stored.held
        own.tally.keep_kinds(trainer.bundle.settings.heads)


def _warm_up(trainer: Trainer, name: str, learned: int) -> None:
    wanted = trainer.bundle.settings.arms[name].warm_up
    trainer.roster.arms[name].warm_up_left = max(wanted - learned, 0)


def _last_with(key: str, now: Fingerprint, earlier: Sequence[Earlier]) -> _Rankers | None:
    stored = last_readable([one for one in earlier if key in one.rankers])
    return _Rankers(stored) if stored and _Rankers(stored).choose(key, [], now) else None


def _paths(key: str | None) -> Iterator[str]:
    """Where a ranker's own columns of the stored impressions lie."""
    for rows in _SETS_OF_ROWS:
        for field, path in OWN_PATHS.items():
            yield f"{rows}.others.{key}.{field}" if key else f"{rows}.{path}"


def _without(rows: Snapshot, prefixes: tuple[str, ...]) -> Snapshot:
    return {name: raw for name, raw in rows.items() if not name.startswith(prefixes)}


def _title(roster: Roster, key: str) -> str:
    return f"arm {' and '.join(roster.names_of(key))}"
