"""How each table is shared among trainers. Every table of a trainer must have a line here."""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from freshrank.core.sharing import merges
from freshrank.errors import FreshrankError


class When(Enum):
    """When a table's changes reach the other trainers."""

    EACH_ROUND = auto()  # the rankers' weights, which diverge if they wait
    EACH_BATCH = auto()  # after the last round of a batch
    FROM_LEADER = auto()  # only the leader writes it, before a batch
    AT_START = auto()  # each goes on from the leader's copy, and the leader's is saved
    NEVER = auto()  # only the leader uses it


class Rule(NamedTuple):
    """How some tables are shared."""

    when: When
    # For rows that several have changed. With None one trainer's stays, and they take turns.
    merge: Callable[..., None] | None = None
    along: tuple[str, ...] = ()  # tables beside it with the same rows, which `merge` gets too


def _ranker(merge: Callable[..., None] | None, *along: str) -> Rule:
    return Rule(When.EACH_ROUND, merge, along)


def _unirec(merge: Callable[..., None] | None, *along: str) -> Rule:
    return Rule(When.EACH_BATCH, merge, along)


# By the tables' names within a ranker. A declared kind's table follows the rule of its stem.
_RANKER = {
    r"(lift\.)?wide|embeddings\.(vectors|sums)": _ranker(merges.added),
    r"(lift\.|network\.)?dropped|label_counts|lift\.labels": _ranker(merges.added),
    r"counters": _ranker(merges.counted),
    r"network\.weights": _ranker(merges.stepped),
    r"network\.(moments|steps)|slate_sample": Rule(When.AT_START),
    r"priors": _ranker(merges.stepped),
    r"(calibration\.|prescorer\.|stack_)(weights|covariance)": _ranker(merges.averaged),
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
    r"unirec\.vectors": _unirec(merges.inherited, "sums", "shares"),
    r"unirec\.(traits|trait_sums|leaning_sums|learned|network\.dropped)": _unirec(merges.added),
    r"unirec\.network\.weights": _unirec(merges.stepped),
    r"unirec\.(leanings|variances)": _unirec(merges.averaged),
    r"unirec\.network\.(moments|steps)": Rule(When.AT_START),
    r"items\.(items|totals)": Rule(When.FROM_LEADER),
    r"items\.neighbours": Rule(When.AT_START),  # a follower adds its own users' clicks, for UniRec
    r"items\.(names|births)": Rule(When.NEVER),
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
