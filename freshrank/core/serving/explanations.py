"""An explanation's details in words: hashed features and attended items get their names back."""

from collections.abc import Collection, Sequence
from datetime import timedelta

import numpy as np

from freshrank.core.serving.objective import by_declared_kind
from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel
from freshrank.messages import Attended, Contribution, SequenceName
from freshrank.models.base import Reasons
from freshrank.models.features import crosses
from freshrank.models.protocol import Model
from freshrank.schema.content import BLOCK
from freshrank.schema.features import CLICKS, Batch
from freshrank.schema.heads import BUILT_IN, Heads
from freshrank.schema.tokens import VALUE_MASK, mix
from freshrank.schema.vocabulary import VOCABULARY

LARGEST = 6
MOST_ATTENDED = 2  # of each sequence
_SEQUENCES: tuple[SequenceName, ...] = ("clicks", "dislikes", "unclicks")
_CONSTANT = [crosses.BIAS, crosses.POSITION]  # the same for every item and user
# These have a feature for each number of a vector, which says nothing by itself.
_SUMMED = {
    crosses.TOPIC: "topics",
    crosses.VECTOR: "vectors",
    crosses.USER_TOPIC: "user × topics",
    crosses.TRAIT_TOPIC: "attributes × topics",
}
_OF_A_VECTOR = {crosses.MATCH: "vector · item's vector", crosses.PROFILE_ITEM: "topics × item"}

Names = list[str | None]


def details(
    model: Model,
    heads: Heads,
    batch: Batch,
    user: str,
    items: Sequence[str],
    history: Sequence[Names],
) -> list[tuple[list[Contribution], list[Attended]]]:
    """The rows of `batch` are `items`, for one user, whose sequences `history` names."""
    reasons = model.explain(batch)
    raw, seen = batch.views, reasons.batch.views
    keys = raw.history[0, CLICKS].tolist()
    clicked = {
        key: f"clicked={name or f'#{key:x}'}"
        for key, name in zip(keys, history[CLICKS], strict=False)
    }
    context = _name_tokens("context", raw.context.row(0), seen.context.row(0))
    profile = _name_tokens("user", raw.profile.row(0), seen.profile.row(0))
    alone, person = {0: ""}, {int(raw.facts["user"][0]): f"user={user}"}

    explanations = []
    for row, name in enumerate(items):
        item = {int(batch.item[row]): f"item={name}"}
        attributes = _name_tokens(
            "item", batch.attributes.row(row), reasons.batch.attributes.row(row)
        )
        traits = profile | context
        # What each group crosses. A user and an item may share an id, and so a key.
        sides = {
            crosses.USER: (alone, person),
            crosses.ITEM: (alone, item),
            crosses.USER_ITEM: (person, item),
            crosses.CONTEXT: (alone, context),
            crosses.USER_CONTEXT: (person, context),
            crosses.ITEM_CONTEXT: (item, context),
            crosses.ATTRIBUTE: (alone, attributes),
            crosses.USER_ATTRIBUTE: (person, attributes),
            crosses.CONTEXT_ATTRIBUTE: (context, attributes),
            crosses.PROFILE: (alone, profile),
            crosses.CLICKED_ITEM: (clicked, item),
            crosses.PROFILE_ATTRIBUTE: (profile, attributes),
            crosses.PROFILE_ITEM: (profile, item),
            crosses.MATCH: (alone, _name_matches(traits, attributes)),
            crosses.WORD: (alone, traits | attributes),
            crosses.USER_WORD: (person, attributes),
            crosses.TRAIT_WORD: (traits, attributes),
        }
        summed = _SUMMED | {crosses.REPEAT: _name_repeats(*batch.exposure[row].tolist())}
        chosen, logits = _largest(reasons, row, summed)
        names = [summed.get(at) or _name_feature(key, at, *sides[at]) for key, at in chosen]
        names += (VOCABULARY.name(one, "candidate") for one in batch.features.row(row).tolist())
        logits = np.vstack([logits, reasons.lifts[slice(*batch.features.starts[row : row + 2])]])
        order = _by_size(logits)
        wide = list(
            map(
                Contribution,
                (names[at] for at in order),
                *logits[order, : len(BUILT_IN)].T.tolist(),
                by_declared_kind(logits[order], heads),
            )
        )
        attention = [] if reasons.attention is None else _attended(reasons.attention[row], history)
        explanations.append((wide, attention))
    return explanations


def _name_tokens(side: str, raw: Array, bucketed: Array) -> dict[int, str]:
    pairs = zip(raw.tolist(), bucketed.tolist(), strict=True)
    return {seen: VOCABULARY.name(token, side) for token, seen in pairs if not BLOCK <= token < 0}


def _name_matches(traits: dict[int, str], attributes: dict[int, str]) -> dict[int, str]:
    return {
        crosses.pair_of_fields(left, right): f"{ours.split('=')[0]} = {theirs.split('=')[0]}"
        for left, ours in traits.items()
        for right, theirs in attributes.items()
        if not (left ^ right) & VALUE_MASK
    }


def _name_repeats(shown: int, since_shown_s: float, since_clicked_s: float) -> str:
    parts = []
    if shown:
        times = "once" if shown == 1 else f"{shown} times"
        parts.append(f"shown {times}, last {timedelta(seconds=round(since_shown_s))} ago")
    if since_clicked_s >= 0:
        parts.append(f"clicked {timedelta(seconds=round(since_clicked_s))} ago")
    return "; ".join(parts)


def _largest(
    reasons: Reasons, row: int, summed: Collection[int]
) -> tuple[list[tuple[int, int]], Array]:
    """The key and group of the features that move any head the most, and their logits."""
    features = reasons.features
    own = np.arange(features.starts[row], features.starts[row + 1])
    # An item that was clicked twice makes the same cross twice.
    keys, groups = features.keys[own], features.groups[own]
    keys = np.where(np.isin(groups, list(summed)), groups, keys)
    keys, first, which = np.unique(keys, return_index=True, return_inverse=True)
    groups, logits = groups[first], np.zeros((len(keys), reasons.logits.shape[1]))
    np.add.at(logits, which, reasons.logits[own])
    chosen = _by_size(logits * ~np.isin(groups, _CONSTANT)[:, None])
    return list(zip(keys[chosen].tolist(), groups[chosen].tolist(), strict=True)), logits[chosen]


def _by_size(logits: Array) -> Array:
    sizes = np.abs(logits).max(1)
    return np.argsort(-sizes, kind="stable")[: min(LARGEST, np.count_nonzero(sizes))]


def _name_feature(key: int, group: int, lefts: dict[int, str], rights: dict[int, str]) -> str:
    left, right = _factors(key, group, np.fromiter(lefts, np.int64), np.fromiter(rights, np.int64))
    if not right and group in _OF_A_VECTOR:
        return _OF_A_VECTOR[group]
    return f"{lefts[left]} × {rights[right]}" if lefts[left] else rights[right]


def _attended(weights: Array, history: Sequence[Names]) -> list[Attended]:
    return [
        Attended(names[position], sequence, float(own[position]))
        for sequence, own, names in zip(_SEQUENCES, weights, history, strict=True)
        for position in np.argsort(-own, kind="stable")[:MOST_ATTENDED].tolist()
        if own[position]
    ]


@kernel
def _factors(key: int, group: int, lefts: Array, rights: Array) -> tuple[int, int]:
    """A hash cannot be undone, but a row has few enough parts to try every pair."""
    for left in lefts:
        for right in rights:
            if mix(left + group, right) == key:
                return left, right
    return 0, 0
