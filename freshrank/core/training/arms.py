"""The rankers of all arms, trained side by side, and kept from harming each other."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from freshrank.config import Settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.fingerprint import arm_digest, fingerprint_of, ranker_key
from freshrank.core.lineup import prefix_of
from freshrank.core.training import tallying
from freshrank.core.training.open_impressions import Own, Shown, by_ranker
from freshrank.core.training.roster import ArmRecord, RankerRecord, Roster
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array, length, take, unflatten
from freshrank.kernels.tables import Snapshot, Table, prefixed
from freshrank.models.base import Scores
from freshrank.models.protocol import Teach, teach
from freshrank.models.registry import build_model, ranker_layout
from freshrank.schema.assignment import CONTROL_ARM
from freshrank.schema.features import Batch, Schedule

_MAX_REASON = 300  # characters
_log = logging.getLogger(__name__)


class ArmRankers:
    """One ranker for each distinct set of model settings, by key. The control's is the bundle's.

    A ranker that raises, or predicts what is not finite, has failed and is left alone. The control
    stands in for the others, so it may fail only while another ranker is promoted.
    """

    def __init__(self, settings: Settings, bundle: ModelBundle) -> None:
        self.control = ranker_key(settings)
        self.models = {self.control: bundle.model}
        self.settings = {self.control: settings}
        self.roster = Roster()
        self._bundle = bundle
        self._heads = settings.heads
        if settings.arms:
            rest = 1 - sum(arm.share for arm in settings.arms.values())
            self.roster.arms[CONTROL_ARM] = ArmRecord(self.control, round(rest, 6))
            self.roster.rankers[self.control] = RankerRecord(bundle.fingerprint)
        for name, arm in settings.arms.items():
            own = None if arm.external else settings.of_arm(name)
            self.roster.arms[name] = ArmRecord(ranker_key(own) if own else None, arm.share)
            if own:
                self._add(name, own)
        for name, record in self.roster.arms.items():
            record.digest = arm_digest(settings, name)
        self._spares = False
        self.others = [key for key in self.models if key != self.control]

    @property
    def lead(self) -> str:
        """The ranker whose predictions stand for the deployment's: a promoted or the control's."""
        arm = self.roster.arms.get(self.roster.assignment.promoted or CONTROL_ARM)
        return (
            arm.ranker if arm and arm.ranker and not self.has_failed(arm.ranker) else self.control
        )

    def has_failed(self, key: str) -> bool:
        return key in self.roster.rankers and bool(self.roster.rankers[key].failure)

    def working(self) -> list[str]:
        return [key for key in self.models if not self.has_failed(key)]

    def prefix(self, key: str) -> str:
        return prefix_of(None if key == self.control else key)

    def tables_of(self, key: str) -> dict[str, Table]:
        return prefixed(f"{self.prefix(key)}model", self.models[key].tables())

    def tables(self) -> dict[str, Table]:
        """Of all but the control's ranker. A failed one's are not worth storing."""
        kept = (self.tables_of(key) for key in self.others if not self.has_failed(key))
        return {name: table for own in kept for name, table in own.items()}

    def moments(self, key: str) -> dict[str, Table]:
        """Those that a ranker's served whitening came from."""
        own = self.tables_of(key).items()
        return {name: table for name, table in own if ".whitening." in name and not table.served}

    @contextmanager
    def guarding(self, key: str) -> Iterator[None]:
        """For any call that runs a ranker's code."""
        try:
            yield
        except (Exception, SystemExit) as error:  # as from a script that parses its arguments
            if key == self.control == self.lead:
                raise
            reason = str(error) if isinstance(error, FreshrankError) else f"it raised {error!r}"
            ranker, names = self.roster.rankers[key], self.roster.names_of(key)
            ranker.failure, ranker.held = " ".join(reason.split())[:_MAX_REASON].rstrip("."), False
            _log.exception("The ranker of arm %s has failed.", " and ".join(names))

    def learn(self, rows: Shown, schedule: Schedule, shown: Array, top_level: Teach) -> Scores:
        """Walk the schedule with each ranker, and return the lead's scores of the `shown` rows.

        A row that any of them has left out is predicted as NaN by all, so that all are measured on
        the same rows.
        """
        scores = {}
        for key in self.working():
            own, walk = rows.seen_by(key), top_level if key == self.lead else teach
            with self.guarding(key):
                scores[key] = found = walk(self.models[key], own.batch, own.logged, schedule)
                own.predicted[shown] = found.predicted
                if not key == self.control == self.lead:
                    studied = np.flatnonzero(~self.models[key].is_skimmed(own.logged)[shown])
                    if not all(np.isfinite(column).all() for column in take(found, studied)):
                        raise FreshrankError("its predictions are not finite")
        if self.lead not in scores:
            failure = self.roster.rankers[self.lead].failure
            raise FreshrankError(
                f"no arm is left to serve, since the control has failed: {failure}"
            )
        if len(left_out := np.flatnonzero(self.left_out(rows))):
            for key in self.models:
                rows.seen_by(key).predicted[left_out] = np.nan
        return scores[self.lead]

    def spare_predictions(self) -> None:
        """Leave out those of the rows that a ranker skims."""
        self._spares = True
        for model in self.models.values():
            model.spare_predictions()

    def left_out(self, rows: Shown) -> Array:
        """[rows] bool: those that are not predicted."""
        is_left_out = np.zeros(len(rows.serial), np.bool_)
        for key in self.models if self._spares else ():
            is_left_out |= self.models[key].is_skimmed(rows.seen_by(key).logged)
        return is_left_out

    def studied_share(self, rows: Shown) -> float:
        """Of these rows, by the ranker that skims the fewest."""
        skimmed = (self.models[key].is_skimmed(rows.seen_by(key).logged) for key in self.working())
        return 1 - min(map(np.count_nonzero, skimmed), default=0) / max(len(rows.serial), 1)

    def measure(self, by_key: dict[str, Array], learned: Array, labels: Array, late: Array) -> None:
        """Add to each ranker's losses, and count the warm-ups down."""
        for key, ranker in self.roster.rankers.items():
            if not ranker.failure:
                predicted = take(by_key[key], learned)
                tallying.measure(ranker.tally, self._heads, predicted, labels, late)
                ranker.learned += len(learned)
        for arm in self.roster.arms.values():
            if arm.ranker and not self.has_failed(arm.ranker):
                arm.warm_up_left = max(arm.warm_up_left - len(learned), 0)

    def flush(self) -> None:
        for key in self.working():
            with self.guarding(key):
                self.models[key].flush()

    def unflatten(self, stored: Snapshot, name: str, like: Shown) -> Shown:
        rows = unflatten(stored, name, like._replace(others=by_ranker({})))
        return rows._replace(others=self.others_of(rows.batch, stored, name))

    def others_of(self, batch: Batch, stored: Snapshot, name: str = "open") -> tuple[Own, ...]:
        """The `others` of impressions that were shown earlier, from where `flatten` put them.

        A ranker that has none there, as it has only just come, sees the rows as of now.
        """
        others, rows = {}, length(batch)
        for key in self.others:
            model, path = self.models[key], f"{name}.others.{key}"
            own = Own.of(batch, model.logged_width, len(self._heads), rows)
            if rows and len(stored.get(f"{path}.logged", ())):
                own = unflatten(stored, path, own)
            elif rows and not self.has_failed(key):
                with self.guarding(key):
                    own.predicted[:] = model.log_features(own.within(batch), own.logged).predicted
            others[key] = own
        return by_ranker(others)

    def _add(self, name: str, settings: Settings) -> None:
        key = ranker_key(settings)
        if key not in self.roster.rankers:
            self.roster.rankers[key] = ranker = RankerRecord(fingerprint_of(settings))
            self.settings[key] = settings
            with self.guarding(key):
                ranker.fingerprint = fingerprint_of(settings, ranker_layout(settings))
                self.models[key] = build_model(settings, settings.device)
        if key in self.models:
            self._bundle.arms[name] = self._bundle.with_ranker(settings, self.models[key])
