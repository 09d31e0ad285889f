"""How well attributes and feedback meet what is shown: the figures, and the words for a misfit."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from freshrank.core.fit.lookalikes import Lookalike

if TYPE_CHECKING:  # clients read these figures in reports, and load no Numba
    from freshrank.kernels.columns import Array
    from freshrank.schema.events import Events

Owner = Literal["item", "user"]

_FEW = {"item": 0.5, "user": 0.25}  # many visitors are anonymous
_FEW_IF_MISSPELLED = 0.99
_MOST_UNJOINED = 0.05
_MOST_RESENT, _MOST_NAMELESS, _LEAST_EVENTS = 0.25, 0.01, 30
_CHANGING = re.compile(
    r"""(?<!\w)\d[\d.,]*%?|: ['"].*has(?=\. Check)|, such as .*(?=, but)| For example.*"""
)
_CAUSES = {
    "user_not_shown": "its user has had no impression. Check that both write user ids alike, that "
    "no impressions are missing, and that their clocks agree",
    "item_not_shown": "its user was shown other items only. Check that both write item ids alike, "
    "that every place that shows items logs them, and that their clocks agree",
    "other_impression": "it names an impression id that the item's showing does not have. Check "
    "that its `impression` is the impression's `id`, or leave it out",
    "other_time": "the item was shown at quite another time. Check the time zones and the clocks",
    "too_late": "it comes over `horizon` after its impression. Check the time zones and the "
    "clocks, or raise `horizon`",
}


class Coverage(msgspec.Struct):
    """How many of the shown items, or of the users of impressions, have attributes."""

    count: float = 0
    described: float = 0
    is_given: bool = False  # whether anybody has attributes
    missing: str = ""  # an id that has none
    given: str = ""  # and one that has

    @property
    def share(self) -> float | None:
        return self.described / self.count if self.count else None

    @classmethod
    def total(cls, parts: Collection[Self]) -> Self:
        return cls(
            sum(part.count for part in parts),
            sum(part.described for part in parts),
            any(part.is_given for part in parts),
            *max(((part.missing, part.given) for part in parts), default=("", "")),
        )

    def beside(self, ids: Iterable[str]) -> Self:
        """Given the ids that have attributes, with the one that is most like the missing one."""
        if not self.missing or (self.share or 0) >= _FEW_IF_MISSPELLED or not (ids := list(ids)):
            return self
        wanted = _plain(self.missing)
        twins = (one for one in ids if _plain(one) == wanted and one != self.missing)
        return msgspec.structs.replace(self, is_given=True, given=next(twins, next(iter(ids))))

    def misfits(self, owner: Owner, least: int = 1) -> Iterator[str]:
        """One sentence or none. `least` is the count below which nothing is judged."""
        is_known = self.missing and self.given and self.missing != self.given
        is_twin = is_known and _plain(self.missing) == _plain(self.given)
        few = _FEW_IF_MISSPELLED if is_twin else _FEW[owner]
        if self.is_given and self.count >= least and (share := self.share or 0) < few:
            example = f": {self.missing!r} has none, and {self.given!r} has" if is_known else ""
            whom = "shown items" if owner == "item" else "users"
            yield (
                f"Only {share:.1%} of the {whom} have attributes{example}. "
                f"Check that the attributes and the impressions write {owner} ids alike, and that "
                f"no {owner}s are left out."
            )


class Joining(msgspec.Struct):
    """How much feedback has met its impression, and by cause how much has not."""

    joined: float = 0
    unjoined: dict[str, float] = {}

    @property
    def count(self) -> float:
        return self.joined + sum(self.unjoined.values())

    @property
    def share(self) -> float | None:
        return self.joined / self.count if self.count else None

    @classmethod
    def total(cls, parts: Collection[Self]) -> Self:
        unjoined: Counter[str] = Counter()
        for part in parts:
            unjoined.update(part.unjoined)
        return cls(sum(part.joined for part in parts), dict(unjoined))

    def misfits(self, least: int = 1, events: "Events | None" = None) -> Iterator[str]:
        """One sentence or none. An example is sought among `events`."""
        if self.count >= least and (share := self.joined / self.count) < 1 - _MOST_UNJOINED:
            cause = max(self.unjoined, key=self.unjoined.__getitem__)
            example = _example(events) if events and cause.endswith("not_shown") else ""
            yield (
                f"Only {share:.1%} of the feedback meets an impression. Of the rest, the most "
                f"common case is that {_CAUSES[cause]}.{example}"
            )


class Naming(msgspec.Struct):
    """How many events have an id that cannot be meant: an earlier event's, or a word for none."""

    count: float = 0
    resent: float = 0
    users: float = 0
    items: float = 0

    @classmethod
    def total(cls, parts: Collection[Self]) -> Self:
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))

    def times(self, factor: float) -> Self:
        return type(self)(*(factor * count for count in msgspec.structs.astuple(self)))

    def misfits(self) -> Iterator[str]:
        if self.count < _LEAST_EVENTS:
            return
        if (share := min(self.resent / self.count, 1)) > _MOST_RESENT:
            yield (
                f"{share:.1%} of the events are skipped as resends, since they have an earlier "
                "one's `id`. Unless they were sent twice, give each event its own id, and not a "
                "session's, or none."
            )
        for owner, count in (("user", self.users), ("item", self.items)):
            if (share := count / self.count) > _MOST_NAMELESS:
                yield (
                    f"{share:.1%} of the events have a word such as null or undefined for their "
                    f"{owner}, and are learned as one {owner}. Give each {owner} an id, or leave "
                    "those events out."
                )


class Fit(msgspec.Struct):
    """All that has been measured of some traffic."""

    items: Coverage = msgspec.field(default_factory=Coverage)
    users: Coverage = msgspec.field(default_factory=Coverage)
    feedback: Joining = msgspec.field(default_factory=Joining)
    lookalikes: list[Lookalike] = []
    naming: Naming = msgspec.field(default_factory=Naming)

    @classmethod
    def total(cls, parts: Collection[Self]) -> Self:
        found = {(one.side, one.field): one for part in parts for one in part.lookalikes}
        return cls(
            Coverage.total([part.items for part in parts]),
            Coverage.total([part.users for part in parts]),
            Joining.total([part.feedback for part in parts]),
            list(found.values()),
            Naming.total([part.naming for part in parts]),
        )

    def shares(self) -> dict[str, Any]:
        """Under the names that every report gives them."""
        return {
            "items_with_attributes": self.items.share,
            "users_with_attributes": self.users.share,
            "join_rate": self.feedback.share,
        }

    def misfits(self, least: int) -> list[str]:
        """`least` is the count below which a share is not judged."""
        return [
            *self.items.misfits("item", least),
            *self.users.misfits("user", least),
            *self.feedback.misfits(least),
            *self.naming.misfits(),
            *map(str, self.lookalikes),
        ]


def gist(misfit: str) -> str:
    """What stays the same in a sentence while its figure and its examples change."""
    return _CHANGING.sub("", misfit)


def _example(events: "Events") -> str:
    """Feedback whose user and item are never shown together, best beside a pair much like them."""
    from freshrank.schema.events import IMPRESSION, PROFILE

    kinds = events.rows["kind"]

    def pairs(rows: "Array") -> Iterable[tuple[str, str]]:
        return zip(events.user_names[rows], events.item_names[rows], strict=True)

    shown = dict.fromkeys(pairs(kinds == IMPRESSION))
    strays = [one for one in pairs((kinds != IMPRESSION) & (kinds != PROFILE)) if one not in shown]
    if not shown or not strays:
        return ""
    plain = {(_plain(user), _plain(item)): (user, item) for user, item in shown}
    twins = ((one, twin) for one in strays if (twin := plain.get((_plain(one[0]), _plain(one[1])))))
    own = next((pair for pair in shown if pair[0] == strays[-1][0]), next(iter(shown)))
    stray, twin = next(twins, (strays[-1], own))
    words = " For example, feedback has user {!r} and item {!r}, and an impression {!r} and {!r}."
    return words.format(*stray, *twin)


def _plain(name: str) -> str:
    """An id without what exports add to it: quotes, padding, capitals and a fraction of zero."""
    return name.strip("'\" ").lower().removesuffix(".0").lstrip("0")
