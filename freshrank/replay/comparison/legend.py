"""Who the contenders are, and how to read the figures."""

from freshrank.replay.comparison.contenders import BASELINE, FROZEN, NIGHTLY, POPULARITY, RIVER
from freshrank.replay.comparison.contest import MIN_DISLIKES
from freshrank.replay.comparison.logged_scores import Baseline
from freshrank.replay.comparison.results import Comparison
from freshrank.replay.comparison.tables import short

_DESCRIPTIONS = {
    "dfn": "freshrank's Deep Feedback Network, which reads what each user clicked, skipped and "
    "disliked.",
    "wide-deep": "freshrank's Wide&Deep model: linear parts and a small network.",
    "ftrl": "freshrank's linear model over crossed features, with no network.",
    RIVER: "River's online linear model on user, item, attributes, context and position.",
    POPULARITY: "Each item's running mean, the same for every user.",
    FROZEN: "{chosen} with its learning stopped at the middle row, while user histories go on. "
    "Judge it on the second half: on the first, the two are the same.",
    NIGHTLY: "{chosen} with its weights and item counts refreshed only every 24 hours, while user "
    "histories go on. It has no model on the first day, so it is in no table that has those rows. "
    "A ranker built to be refreshed nightly may lean less on fresh counts, and do better.",
}


def contenders(comparison: Comparison) -> dict[str, str]:
    """A description of each, by the name that it has in the tables."""
    chosen, described = short(comparison.chosen), {}
    for name in comparison.click.learning:
        if name == BASELINE and comparison.baseline:
            said = _of_baseline(comparison, comparison.baseline)
        else:
            said = _DESCRIPTIONS.get(name, "Your own ranker.").format(chosen=chosen)
        described[short(name)] = said + " The chosen model." * (name == comparison.chosen)
    return described


def notes(comparison: Comparison) -> list[str]:
    """How to read the tables."""
    chosen, results, said = short(comparison.chosen), comparison.by_label().values(), []
    if any(own.groups["all"].slates for own in results):
        said.append(
            "A slate is the rows of one user and time. Slate AUC is how often a positive row was "
            "put above a negative one of the same slate, and NDCG how near the top the positives "
            "were put. Higher is better, and no model is told the logged order. But clicks go "
            "to the top rows, so unless the slates were shuffled, an order like the logged one "
            "gains by that alone."
        )
    else:
        said.append(
            "No slate, the rows of one user and time, has both labels, so the order cannot be "
            "measured. Go by log-loss."
        )
    said.append(
        "Log-loss judges each row's probability by itself; lower is better. AUC compares rows of "
        "any users and times, so knowing who clicks, and when, raises it without ordering anything."
        + " The learning models know each row's position for these two."
        * comparison.has_positions
    )
    if any(own.numeric for own in results):
        said.append(
            "For a number, lower RMSE is better, and the mean predicted should match the mean."
        )
    said.append(
        f"± is a 95% interval, from {comparison.resamples} resamples of the users; a dash means "
        "that the rows cannot tell."
    )
    if len(comparison.click.learning) > 1:
        said.append(
            f"'vs {chosen}' is the contender's figure minus that of {chosen}, on the same rows "
            "and resamples; a star marks a difference whose interval leaves out zero."
        )
    if not comparison.dislike:
        said.append(f"Dislikes are left out: the log has fewer than {MIN_DISLIKES}.")
    return said


def _of_baseline(comparison: Comparison, baseline: Baseline) -> str:
    said = f"Your own scores, from the column '{baseline.column}', which no model was given. "
    if baseline.are_probabilities:
        said += "They fit the click rate, so they are read as probabilities of a click."
    elif baseline.in_unit_range:
        said += "They lie between 0 and 1 but do not fit the click rate, so they have no log-loss."
    else:
        said += "They are no probabilities, so they have no log-loss."
    if any(BASELINE in own.learning for own in comparison.feedback.values()):
        said += " This one score also stands for other kinds, which the models predict one by one."
    return said
