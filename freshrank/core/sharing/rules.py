"""How each table is shared among trainers. Every table of a trainer must have a line here."""

import re
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from freshrank.core.sharing import merges
from freshrank.errors import FreshrankError
from freshrank.kernels.tables import Table


class When(Enum):
    """When a table's changes reach the other trainers."""

    EACH_ROUND = auto()  # the rankers' weights, which diverge if they wait
    ALL_REDUCED = auto()  # a network's, which are dense; in each round too
    EACH_BATCH = auto()  # after the last round of a batch
    AT_START = auto()  # each goes on from the leader's copy, and the leader's is saved
    FROM_UNIREC = auto()  # one follower learns it, and sends the leader its changes
    FOR_UNIREC = auto()  # that follower goes on from the leader's copy, and counts as it does
    NEVER = auto()  # only the leader uses it


OF_RANKERS = When.EACH_ROUND, When.ALL_REDUCED, When.EACH_BATCH, When.AT_START
OF_UNIREC = When.FROM_UNIREC, When.FOR_UNIREC


class Rule(NamedTuple):
    """How some tables are shared."""

    when: When
    # For rows that several have changed. With None one trainer's stays, and they take turns.
    merge: Callable[..., None] | None = None
    along: tuple[str, ...] = ()  # tables beside it with the same rows, which `merge` gets too


def _ranker(merge: Callable[..., None] | None, *along: str) -> Rule:
    return Rule(When.EACH_ROUND, merge, along)


# By the tables' names within a ranker. A declared kind's table follows the rule of its stem.
_RANKER = {
    r"(lift\.)?wide": _ranker(merges.accumulated),
    r"embeddings\.(vectors|sums)": _ranker(merges.added),
    r"(lift\.|network\.)?dropped|label_counts|lift\.labels": _ranker(merges.added),
    r"counters": _ranker(merges.counted),
    r"network\.weights": Rule(When.ALL_REDUCED),
    r"network\.(moments|steps)|slate_sample": Rule(When.AT_START),
    r"priors": _ranker(merges.tuned),
    r"(calibration\.|stack_)(weights|covariance)": _ranker(merges.averaged),
    r"prescorer\.(weights|covariance)": Rule(When.EACH_BATCH, merges.averaged),
    r"calibration\.clicks|lift\.usual|positives|whitening\.moments": _ranker(merges.averaged),
    r"calibration\.experience|whitening\.steps": _ranker(merges.greatest),
    r"factors\.rows": _ranker(merges.fitted, "chains"),
    r"factors\.totals": _ranker(merges.totalled),
    r"factors\.labels": _ranker(None),  # once `ring.py` has given each a place of its own
    # Samples, caches and moving averages, for which any one trainer's users are a fair sample.
    r"(lift\.)?(quantiles|wide_rates)|top_position|targets|company|traits": _ranker(None),
    r"content\.\w+\.\w+\.(fit|progress|sample)": _ranker(None),
    r"whitening\.transform|network\.buffers": _ranker(None),
}
_RULES = {
    **{rf"(.+\.)?model\.({name})(\.(p|mean)_.+)?": rule for name, rule in _RANKER.items()},
    r"unirec\..+": Rule(When.FROM_UNIREC),
    r"items\.(items|totals|neighbours|names)": Rule(When.FOR_UNIREC),
    r"items\.births": Rule(When.NEVER),
    # The leader judges and counts every step, just as one trainer does.
    r"(guard|influence|measured)\..+": Rule(When.NEVER),
}


def rules_for(names: list[str]) -> dict[tuple[str, ...], Rule]:
    """Each of these tables with its rule, and with those that go along."""
    found = {}
    for name in names:
        if rule := next((one for own, one in _RULES.items() if re.fullmatch(own, name)), None):
            found[name, *(f"{name.rpartition('.')[0]}.{other}" for other in rule.along)] = rule
    if lacking := sorted(set(names).difference(*found)):
        raise FreshrankError(f"no rule says how trainers share {', '.join(lacking)}")
    return found


def shared_when(tables: Mapping[str, Table], *times: When) -> dict[str, Table]:
    """Those of the tables whose rule has one of these times."""
    rules = rules_for(list(tables)).items()
    return {name: tables[name] for names, rule in rules if rule.when in times for name in names}
