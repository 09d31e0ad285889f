"""How a log was randomised, which decides the question that it can answer."""

from typing import Literal, NamedTuple

import numpy as np

from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array, take
from freshrank.replay.evaluation.slates import Slates

Among = Literal["slate", "catalogue"]
Kind = Literal["shuffled", "reordered", "drawn", "explored"]

USUAL_TOP = 5
HOW_TO_RANDOMISE = (
    "Send freshrank's entries back in your impressions, with their `propensity`, or log each "
    "item's chance of its position. If every slate was shuffled uniformly, add --shuffled."
)
_ROUNDING = 1.01  # of a logged chance
_MORE_THAN_SHOWN = 1.25
_MOSTLY = 0.9


class Design(NamedTuple):
    """The slates that can be used, and the chance with which each row came to be there.

    `shuffled` and `reordered` slates hold all of their candidates, in an order that is uniform or
    not. `drawn` ones took theirs from the catalogue. `explored` ones are freshrank's own lists.
    """

    kind: Kind
    slates: Slates
    chance: Array  # of this item here or, in `explored` lists, of its being shown at all
    top: int
    notes: list[str]

    @property
    def among(self) -> Among:
        return "slate" if self.kind in ("shuffled", "reordered") else "catalogue"


def design_of(slates: Slates, top: int | None, among: Among | None, is_shuffled: bool) -> Design:
    """Raises if the log can answer nothing."""
    notes: list[str] = []

    def kept(usable: Array, why: str) -> Slates:
        if not usable.any():
            raise FreshrankError(f"no slate can be used: all {why}")
        if lost := np.count_nonzero(~usable & (slates.rank == 0)):
            notes.append(f"{lost:,} slates are left out, as they {why}.")
        return take(slates, np.flatnonzero(usable))

    is_repeated = (slates.rank > 0) & (slates.place == np.roll(slates.place, 1))
    slates = kept(slates.wholly(~is_repeated), "have two items at one position")
    if not is_shuffled:
        _check_random(slates.propensity)
        is_known = ~np.isnan(slates.propensity)
        if _is_explored(slates, is_known):
            if among == "slate":
                raise FreshrankError(
                    "only some entries of these lists were placed by chance, and the others were "
                    "never reordered; leave out --among slate"
                )
            slates = kept(slates.wholly(slates.place == slates.rank), "lack a position above")
            return Design("explored", slates, _exposed(slates), top or _half(slates), notes)
        slates = kept(slates.wholly(is_known), "lack a propensity")
        is_shuffled = among != "catalogue" and _is_uniform(slates)
    if not is_shuffled and (among or _widest(slates)) == "catalogue":
        return Design("drawn", slates, slates.propensity, top or USUAL_TOP, notes)
    if slates.size.max() == 1:
        raise FreshrankError(
            "the log has no slates to reorder: rows of one user and time, each with its position. "
            "Name the positions with --column position=NAME or, for items that were drawn one at "
            "a time, give each its chance in a column `propensity`"
        )
    if not is_shuffled:
        return Design("reordered", slates, slates.propensity, top or _half(slates), notes)
    _check_shuffled(slates)
    # Given which items were shown, each order is as likely, however large the pool behind them.
    return Design("shuffled", slates, 1 / slates.size, top or _half(slates), notes)


def _half(slates: Slates) -> int:
    """If all of a slate were its top, every contender would have the same items there."""
    return int(np.clip(np.median(slates.size[slates.rank == 0]) // 2, 1, USUAL_TOP))


def _check_random(propensities: Array) -> None:
    if not (propensities * _ROUNDING < 1).any():
        raise FreshrankError(
            "every propensity is 1, so the logger never chose by chance, and the log cannot tell "
            f"what another choice would have got. {HOW_TO_RANDOMISE}"
        )


def _is_explored(slates: Slates, is_known: Array) -> bool:
    """Whether single entries have a propensity, as opposed to whole slates."""
    if is_known.all():
        return False
    listed = is_known & (slates.size > 1)
    if not listed.any():
        raise FreshrankError(
            "only some items have a propensity, and they are in no slate. For freshrank's lists, "
            "send each page as one impression. For any other log, give every row its propensity, "
            "or keep only the rows that have one"
        )
    return bool(slates.wholly(is_known)[listed].mean() < _MOSTLY)


def _is_uniform(slates: Slates) -> bool:
    """Whether each slate's items all had one chance, as when a pool is shuffled and cut."""
    chance = slates.propensity
    ratio = chance / chance[np.arange(len(chance)) - slates.rank]
    is_even = (np.abs(np.log(ratio)) < np.log(_ROUNDING)) & (chance * slates.size < _ROUNDING)
    return bool(is_even.all() and (slates.size > 1).mean() > _MOSTLY)


def _widest(slates: Slates) -> Among:
    """The mean of 1 / propensity is the number of items that could have taken a position."""
    could = (1 / slates.propensity).mean()
    is_wider = slates.size.max() == 1 or could > _MORE_THAN_SHOWN * slates.size.mean()
    return "catalogue" if is_wider else "slate"


def _check_shuffled(slates: Slates) -> None:
    """A chi-squared test, with a wide margin, that no items tend to stand high or low."""
    items = np.unique(slates.item, return_inverse=True)[1]
    lean = np.bincount(items, slates.rank - (slates.size - 1) / 2)
    variance = np.bincount(items, (slates.size**2 - 1) / 12)
    squares = lean[variance > 0] ** 2 / variance[variance > 0]
    if squares.sum() > 1.2 * len(squares) + 10 * np.sqrt(2 * len(squares)):
        raise FreshrankError(
            "the slates were not shuffled uniformly: some items stand higher than chance allows. "
            "Give each item's true chance of its position as `propensity`, without --shuffled, "
            "or keep only the slates that were shuffled"
        )


def _exposed(slates: Slates) -> Array:
    """An explored item could have been drawn for any position, so each stands for its share.

    One of the ranker's own is shown unless draws push it off the end. That chance is not published,
    so it is counted: the share of the lists of this size that have so many of the ranker's own.
    """
    is_own = np.isnan(slates.propensity)
    before = is_own.cumsum() - is_own
    own_rank = before - before[np.arange(len(before)) - slates.rank]
    _, cells, counts = np.unique(
        (slates.size * slates.size.max() + own_rank)[is_own],
        return_inverse=True,
        return_counts=True,
    )
    chance: Array = slates.propensity * slates.size
    chance[is_own] = counts[cells] / np.bincount(slates.size[slates.rank == 0])[slates.size[is_own]]
    return chance
