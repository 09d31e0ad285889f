"""One surface's rules, applied to users: what each may be offered, and what an entry breaks."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from freshrank.config import Settings
from freshrank.config.lists import CLICKED_FOR, Surface, check_readable, condition_of
from freshrank.core.serving.eligibility import EligibleItems, ItemView
from freshrank.core.serving.list_request import Breach, ListRequest
from freshrank.core.serving.ruled_view import ItemViews
from freshrank.core.serving.variety import Variety
from freshrank.errors import RuleError
from freshrank.kernels.columns import Array, Ragged, length, take
from freshrank.kernels.jit import kernel
from freshrank.messages import MAX_VALUES, Attributes
from freshrank.rules.columns import ID, field_bits, words_of
from freshrank.rules.evaluation import bound, passing
from freshrank.rules.recovery import words_in
from freshrank.rules.tree import Condition, Field, Logic, fields_of, ordered_fields
from freshrank.schema.declared import Declared
from freshrank.schema.events import NEVER, tokens_of
from freshrank.schema.features import UserFeatures
from freshrank.schema.keys import keys_of
from freshrank.schema.spelling import normal_name
from freshrank.schema.tokens import FIELD_MASK, VALUE_MASK
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.exposure import exposure_of
from freshrank.state.users.sequences import ServingFeatures


class SurfaceRules:
    """A surface's rules together with those of one request."""

    def __init__(
        self,
        settings: Settings,
        surface: Surface,
        request: ListRequest,
        catalogue: Catalogue,
        item_views: ItemViews,
    ) -> None:
        self.surface = surface
        self.k = surface.top_k if request.k is None else request.k
        self.earlier = keys_of(request.earlier)
        self.variety = Variety(surface.max_per, catalogue) if surface.max_per else None
        self._history = settings.history
        self._catalogue = catalogue
        self._item_views = item_views
        self._excluded = np.append(keys_of(request.exclude), self.earlier)
        self._keeps_context = request.context is None
        given = {**surface.context, **(request.context or {})}
        self._context: Attributes = {normal_name(name): value for name, value in given.items()}
        self._rule = _both(surface.where, request.where, catalogue.declared)
        self._asked = request.where
        self._read = sorted(one for one in fields_of(self._rule) if one.side != "item")
        self.is_personal = bool(self._read or request.where)
        self._ordered = ordered_fields(self._rule)

    def features(self, views: UserFeatures) -> UserFeatures:
        """The users as the model is to see them on this surface."""
        views = views.with_history(self._history)
        if self._keeps_context and not self._context:
            return views
        given = tokens_of("context", self._context, self._catalogue.declared)
        replaced = {field_bits(Field("context", name)) for name in self._context}
        merged = []
        for row in range(len(views.facts)):
            latest = views.context.row(row).tolist() if self._keeps_context else []
            kept = [one for one in latest if one >= 0 and one & FIELD_MASK not in replaced]
            # The tokens of text and vectors are negative, come last, and belong together.
            content = [one for one in given if one < 0] or [one for one in latest if one < 0]
            merged.append([*(one for one in given if one >= 0), *kept][: 2 * MAX_VALUES] + content)
        return views._replace(context=Ragged.of(merged))

    def groups(self, views: UserFeatures, eligible: EligibleItems) -> list[tuple[ItemView, Array]]:
        """Each view that some of the users have, with their rows."""
        max_age, now_ms = self.surface.max_age, int(views.facts["ts"].max())
        is_plain, cached = not max_age and not self.variety, self._item_views.get
        groups: list[tuple[ItemView, Array]] = [
            (eligible if rule is True and is_plain else cached(rule, max_age, now_ms), rows)
            for rule, rows in self._by_rule(views)
        ]
        if self._asked and len(eligible) and not any(len(view) for view, _ in groups):
            self._check_spelling()
        return groups

    def excluded(self, serving: ServingFeatures) -> Ragged:
        """The keys that each user must not be offered, whatever their view holds."""
        seen = serving.seen
        spent = Ragged(seen.starts, seen.values["item"] * (self._spent(seen.values) != 0))
        return Ragged(*_joined(serving.excluded, spent, self._excluded))

    def breaches(self, serving: ServingFeatures, lists: Ragged, *, given: bool) -> Array:
        keys, owners = lists.values, np.arange(length(lists)).repeat(lists.sizes)
        disliked, found = serving.excluded, np.zeros(len(keys), np.int8)
        # Of several breaches the first is given, so it is written last.
        found[self.expiries(keys) <= serving.views.facts["ts"][owners]] = Breach.MAX_AGE
        for rule, rows in self._by_rule(serving.views):
            if rule is not True:
                own = take(Ragged(lists.starts, np.arange(len(keys))), rows).values
                passed = passing(rule, self._item_views.table.some(keys[own]).column, len(own))
                found[own[~passed]] = Breach.WHERE
        spent = self._spent(exposure_of(serving.seen, owners, keys), given=given)
        found = np.where(spent != Breach.NONE, spent, found)
        if len(self._excluded):
            found[np.isin(keys, self._excluded)] = Breach.EXCLUDED
        found[self._catalogue.removed.rows(keys) >= 0] = Breach.REMOVED
        if len(disliked.values):
            # Keys are hashes, so each pair of a row and an item has its own sum.
            pairs = disliked.values + np.arange(length(lists)).repeat(disliked.sizes)
            found[np.isin(keys + owners, pairs)] = Breach.DISLIKED
        if self.variety:
            for start, stop in pairwise(lists.starts):
                own = start + np.flatnonzero(found[start:stop] == Breach.NONE)
                kept = self.variety.admitted(keys[own], self.variety.tally(self.earlier), len(own))
                found[np.delete(own, kept)] = Breach.MAX_PER
        return found

    def expiries(self, keys: Array) -> Array:
        """The first millisecond in which each item is too old, or NEVER."""
        if not self.surface.max_age:
            return np.full(len(keys), NEVER)
        births = self._item_views.table.some(keys).births()
        return np.where(births < NEVER, births + int(self.surface.max_age) + 1, NEVER)

    def unreadable(self, views: UserFeatures) -> list[Field]:
        """Those of the first user's fields that `where` names, and that have no usable value."""
        words = np.array(self._words(views, 0), np.int64)
        fields, is_text = words[::2] & FIELD_MASK, np.isnan(words[1::2].view(np.float64))
        return [
            field
            for field in self._read
            if field_bits(field) not in (fields[~is_text] if field in self._ordered else fields)
        ]

    def _check_spelling(self) -> None:
        """No item passes the request's `where`. A misspelt name must not look like no match."""
        for field in sorted(fields_of(condition_of(self._asked))):
            if (
                field.side == "item"
                and field.name != ID
                and not self._catalogue.has_met(field.name)
            ):
                raise RuleError(f"where: no item has had {field}; check its spelling")

    def _spent(self, exposure: Array, *, given: bool = False) -> Array:
        """For each EXPOSURE, the rule that it breaks, as int8."""
        surface, clicked_s = self.surface, exposure["since_clicked_s"]
        clicked_for = surface.clicked_for
        if clicked_for is None and not given:
            clicked_for = CLICKED_FOR
        found, was_clicked = np.zeros(len(exposure), np.int8), clicked_s >= 0
        if surface.max_repeats:
            shown_s = exposure["since_shown_s"]
            is_repeated = exposure["shown"] - was_clicked >= surface.max_repeats
            is_repeated &= ~was_clicked | (shown_s < clicked_s)
            found[is_repeated & (shown_s < surface.repeats_for.seconds)] = Breach.REPEATED
        if clicked_for:
            found[was_clicked & (clicked_s < clicked_for.seconds)] = Breach.CLICKED
        return found

    def _by_rule(self, views: UserFeatures) -> list[tuple[Condition, Array]]:
        """What is left of `where` for each group of users, with their rows."""
        if not self._read:
            return [(bound(self._rule, ()), np.arange(len(views.facts)))]
        groups: defaultdict[Condition, list[int]] = defaultdict(list)
        for row in range(len(views.facts)):
            groups[bound(self._rule, self._words(views, row))].append(row)
        return [(rule, np.array(rows)) for rule, rows in groups.items()]

    def _words(self, views: UserFeatures, row: int) -> tuple[int, ...]:
        """Of all that `where` reads of one user."""
        words: list[int] = []
        for field in self._read:
            is_context, bits = field.side == "context", field_bits(field)
            if is_context and (field.name in self._context or not self._keeps_context):
                words += words_of("context", {field.name: self._context.get(field.name)})
                continue
            held: Sequence[int] = (views.context if is_context else views.profile).row(row).tolist()
            tokens = tuple(one for one in held if one >= 0 and one & FIELD_MASK == bits)
            if field == ("user", ID) and not tokens and (key := int(views.facts["user"][row])):
                tokens = (bits | key & VALUE_MASK,)
            words += words_in(tokens, field in self._ordered)
        return tuple(words)


@kernel
def _joined(first: Ragged, second: Ragged, last: Array) -> tuple[Array, Array]:
    """As a `Ragged`, the keys but 0 of each row of the two, and then the `last`."""
    starts, at = np.zeros(len(first.starts), np.int64), 0
    keys = np.empty(len(first.values) + len(second.values) + len(starts) * len(last), np.int64)
    for row in range(len(starts) - 1):
        own = first.values[first.starts[row] : first.starts[row + 1]]
        for part in own, second.values[second.starts[row] : second.starts[row + 1]], last:
            for key in part:
                keys[at] = key
                at += key != 0
        starts[row + 1] = at
    return starts, keys[:at]


def _both(own: str | None, asked: str | None, declared: Declared) -> Condition:
    if asked is None:
        return condition_of(own)
    try:
        check_readable((field.name for field in fields_of(condition_of(asked))), declared)
        return Logic("and", (condition_of(own), condition_of(asked)))
    except RuleError as error:
        raise RuleError(f"where: {error}") from None
