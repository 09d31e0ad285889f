"""An evaluation in plain words, and its tables."""

from collections.abc import Callable, Iterator
from functools import partial

from freshrank.replay.evaluation.estimators import Interval
from freshrank.replay.evaluation.results import MIN_EVENTS, Evaluation
from freshrank.schema.heads import Heads

_HEADINGS = {"ips": "IPS", "snips": "self-normalised", "doubly_robust": "doubly robust"}
_OF_RATES, _OF_MEANS = ("rate", "difference, in points"), ("mean", "difference")
_BY_ITEM_AND_POSITION = (
    "Feedback is taken to depend on the item and its position, not on its neighbours."
)
_FROM_CATALOGUE = "Each contender chooses among the recent items with the best record so far."
_METHODS = {
    "shuffled": "The slates were shuffled uniformly, and each contender reorders them. "
    + _BY_ITEM_AND_POSITION,
    "reordered": f"Each contender reorders the logged slates. {_BY_ITEM_AND_POSITION}",
    "drawn": f"{_FROM_CATALOGUE} {_BY_ITEM_AND_POSITION}",
    "explored": f"These are freshrank's lists. {_FROM_CATALOGUE} A position is taken to scale "
    "every item's feedback alike, by a factor that the explored entries' clicks tell.",
}


def conclusion(found: Evaluation) -> str:
    """On clicks, by the doubly robust estimate."""
    (model, ours), *rivals = found.contenders.items()
    places = "the top place" if found.top == 1 else f"the top {found.top} places"
    if ours.refusal:
        return f"This log cannot tell what {model} would have got in {places}: {ours.refusal}."
    if "click" not in ours.rates:
        return f"This log has too few clicks to tell what {model} would have got in {places}."
    rate = ours.rates["click"]["doubly_robust"]
    sentences = [
        f"In {places}, {model} would have had a click rate of {_cell(rate)}, where the "
        f"logged order had {_percent(found.logged['click'].value)}.",
        _verdict(rate.difference, "the logged order"),
        *(_verdict(x.model_lead["click"], name) for name, x in rivals if "click" in x.model_lead),
    ]
    return " ".join(sentences)


def _verdict(lead: Interval, other: str) -> str:
    if lead.low <= 0 <= lead.high:
        return f"The log cannot tell it from {other}."
    side, (least, most) = (
        "more" if lead.low > 0 else "fewer",
        sorted(map(abs, (lead.low, lead.high))),
    )
    return f"It gets {100 * least:.2g} to {100 * most:.2g} {side} clicks in 100 than {other}."


def tables(found: Evaluation, heads: Heads) -> Iterator[list[list[str]]]:
    """For each kind of feedback, lines of cells. The first has the headings."""
    for head in (head for head in heads if head.name in found.logged):
        cell = partial(_cell, form="{:{}.5g}".format if head.numeric else _percent)
        lines = [
            [head.name, *(_OF_MEANS if head.numeric else _OF_RATES)],
            ["logged order", cell(found.logged[head.name]), ""],
        ]
        for name, result in found.contenders.items():
            rates = result.rates.get(head.name, {})
            lines.append([name, "" if rates else "no estimate", ""])
            for key, rate in rates.items():
                difference = cell(rate.difference, sign="+").replace("%", "")
                lines.append([f"  {_HEADINGS[key]}", cell(rate), difference])
        yield lines


def _percent(rate: float, sign: str = "") -> str:
    """To three digits, since a rare kind's rate may be a hundredth of one percent."""
    return f"{100 * rate:{sign}#.3g}".removesuffix(".") + "%"


def _cell(interval: Interval, form: Callable[[float, str], str] = _percent, sign: str = "") -> str:
    value, low, high = (form(x, sign) for x in (interval.value, interval.low, interval.high))
    return f"{value} ({low} to {high})"


def remarks(found: Evaluation) -> Iterator[str]:
    """What stands behind each contender's figures, or why it has none, and then the method."""
    for name, result in found.contenders.items():
        if result.refusal:
            yield f"{name} has no estimate: {result.refusal}."
            continue
        rare = ", ".join(kind for kind in found.logged if kind not in result.rates)
        yield (
            f"{name}: effective sample size {result.effective_sample_size:,.0f}, mean weight "
            f"{result.mean_weight:.2f}."
        ) + (f" No estimate for {rare}: its choices met fewer than {MIN_EVENTS}." if rare else "")
    yield (
        f"From {found.slates:,} slates of {found.users:,} users, with 95% intervals. "
        f"{_METHODS[found.design]} Each learner starts from nothing, and never sees the future."
    )
    yield from found.notes
