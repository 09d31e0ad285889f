"""The feed's and the arms' figures as Prometheus gauges."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily

from freshrank.core.training.roster import ArmState
from freshrank.runtime.status import Status

_FAMILIES = {  # metric: its labels, and its help
    "feed_rate": ("kind", "Recent feedback for each impression, over all users."),
    "feed_trend": ("kind", "That rate's relative change, if it is clear; otherwise 0."),
    "arm_state": ("arm state", "1 for the state that an arm is in, and 0 for the others."),
    "arm_share": ("arm", "The share of users that it has now."),
    "arm_warm_up_impressions": ("arm", "Left before it takes users."),
    "arm_log_loss": ("arm", "Of its ranker's recent click predictions."),
    "arm_impressions": ("arm", "Shown to its users in the running test."),
    "arm_rate": ("arm kind", "Feedback for each impression in the running test."),
    "arm_difference": ("arm kind figure", "From the control, relative: change, low and high."),
    "arm_verdict": ("arm kind", "1 if clearly better than the control, -1 if worse, else 0."),
    "arm_mismatch": ("arm", "1 if it has clearly more or fewer users than its share."),
}


def experiment_gauges(status: Status) -> list[GaugeMetricFamily]:
    families = {
        name: GaugeMetricFamily(f"freshrank_{name}", meaning, labels=labels.split())
        for name, (labels, meaning) in _FAMILIES.items()
    }
    for name, labels, value in _samples(status):
        if value is not None:
            families[name].add_metric(labels, value)
    return list(families.values())


def _samples(status: Status) -> Iterator[tuple[str, list[str], float | None]]:
    for kind, rate in status.feed.rates.items():
        yield "feed_rate", [kind], rate
    for kind, trend in status.feed.trends.items():
        yield "feed_trend", [kind], trend.change if trend.verdict in ("rising", "falling") else 0
    for arm in status.arms:
        for state in get_args(ArmState):
            yield "arm_state", [arm.name, state], int(state == arm.state)
        yield "arm_share", [arm.name], arm.share
        yield "arm_warm_up_impressions", [arm.name], arm.warm_up_left
        yield "arm_log_loss", [arm.name], arm.log_loss
        if not arm.result:
            continue
        yield "arm_impressions", [arm.name], arm.result.impressions
        yield "arm_mismatch", [arm.name], int(arm.result.mismatch)
        for kind, rate in arm.result.rates.items():
            yield "arm_rate", [arm.name, kind], rate
        for kind, difference in arm.result.differences.items():
            yield "arm_verdict", [arm.name, kind], {True: 1, False: -1, None: 0}[difference.better]
            for figure in ("change", "low", "high"):
                yield "arm_difference", [arm.name, kind, figure], getattr(difference, figure)
