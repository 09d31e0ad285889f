"""Making lists that keep `max_per` and are full: once before the ranker, and once after it."""

from collections.abc import Callable

import numpy as np

from freshrank.core.serving.eligibility import EligibleItems
from freshrank.core.serving.retrieval import Query
from freshrank.core.serving.surface_rules import SurfaceRules
from freshrank.kernels.columns import Array, take
from freshrank.kernels.key_index import numbered
from freshrank.state.users.sequences import ServingFeatures


def widen(candidates: Array, spare: Callable[[], Array], query: Query, rules: SurfaceRules) -> None:
    """Give no value a larger share of each row of `candidates` than it may have of the list.

    Others take the places that this frees: from that row of `spare`, and then from the whole view.
    """
    variety, count = rules.variety, candidates.shape[1]
    assert variety
    times = -(-count // max(rules.k, 1))
    is_narrow = variety.may_exceed(candidates, times)
    for view, rows in query.groups:
        for row in rows[is_narrow[rows]]:
            offered, tally = np.append(candidates[row], spare()[row]), variety.tally(times=times)
            offered = offered[numbered(offered).firsts]
            offered = offered[offered != 0]
            kept = offered[variety.admitted(offered, tally, count)].tolist()
            if len(kept) < count:
                barred = np.append(query.excluded.row(row), offered)
                kept += variety.more(view, tally, barred, count - len(kept))
            candidates[row] = kept + [0] * (count - len(kept))


def narrow(
    ranked: Array,
    keys: Array,
    serving: ServingFeatures,
    rules: SurfaceRules,
    eligible: EligibleItems,
) -> bool:
    """Blank the candidates and draws that cannot be used, and put those candidates last.

    `ranked` has each user's columns of candidates in `keys`, the best first, and the draws follow
    those. Return True if a list was short and has gained keys: then score them, and call again.
    """
    variety, count = rules.variety, ranked.shape[1]
    assert variety
    has_gained, chosen = False, []
    for row, (order, own) in enumerate(zip(ranked, keys, strict=True)):
        offered, tally = own[order[own[order] != 0]], variety.tally(rules.earlier)
        kept = variety.admitted(offered, tally, rules.k)
        order[:] = np.append(order[kept], np.delete(order, kept))
        own[order[len(kept) :]] = 0
        chosen.append((order[: len(kept)], own, tally))
        if len(kept) < rules.k:
            [(view, _)] = rules.groups(take(serving.views, np.array([row])), eligible)
            barred = np.append(serving.excluded.row(row), offered)
            more = variety.more(view, tally, barred, rules.k - len(kept))
            own[order[len(kept) : len(kept) + len(more)]] = more
            has_gained |= bool(more)
    for best, own, tally in [] if has_gained else chosen:
        if own[count:].any():
            best[:] = best[variety.make_room(own[best], own[count:], tally)]
    return has_gained
