"""The lines of `freshrank status` about the feed, its arms and their tests."""

from collections.abc import Iterator
from datetime import UTC, datetime

from freshrank.cli.output import figure
from freshrank.core.experiments.figures import ArmStatus, Change, Comparison, Feed
from freshrank.runtime.status import Status

_UNITS_MS = {"days": 86_400_000, "hours": 3_600_000, "minutes": 60_000}


def experiment_lines(now: Status) -> Iterator[str]:
    """Of the finished tests it gives only the last. The JSON has the earlier ones too."""
    feed = now.feed
    if feed.rates:
        span, until = _span(feed.span_ms), time_of(feed.until_ms)
        yield f"{'feed':16}the {span} up to {until}, against as long before"
    for kind, rate in feed.rates.items():
        trend = feed.trends[kind]
        yield f"  {kind:13} {_rate(kind, rate, feed)}, {trend.verdict}{_change(trend)}"
        if (gain := feed.since_start.get(kind)) and gain.verdict in ("rising", "falling"):
            yield f"{'':16}since the start{_change(gain)}"
    for arm in now.arms:
        yield f"{'arm ' + arm.name:15} {_arm(arm)}"
    running = [test for test in now.tests if test.until_ms is None]
    finished = [test for test in now.tests if test.until_ms is not None and _has_begun(test)]
    for test in running + finished[:1]:
        yield from _test(test, feed)


def time_of(ms: int) -> str:
    return f"{datetime.fromtimestamp(ms // 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _has_begun(test: Comparison) -> bool:
    return any(result.impressions for result in test.results.values())


def _arm(arm: ArmStatus) -> str:
    parts = [arm.state, f"{100 * arm.share:g}% of users", f"{arm.impressions:,} impressions"]
    if arm.model:
        parts += [arm.model, f"log-loss {figure(arm.log_loss)}"]
    if arm.warm_up_left:
        parts.append(f"{arm.warm_up_left:,} labels still to learn")
    return ", ".join(parts)


def _test(test: Comparison, feed: Feed) -> Iterator[str]:
    since = f"from {time_of(test.since_ms) if test.since_ms > 0 else 'the start'}"
    if test.until_ms is None:
        yield f"{'running test':16}{since}"
    else:
        yield f"{'finished test':16}{since} to {time_of(test.until_ms)}, when {test.ended_by}"
    for name, result in test.results.items():
        yield f"  {name:13} about {result.users:,} users, {result.impressions:,} impressions"
        if result.mismatch:
            yield (
                f"    Its users do not match its share of {100 * result.share:g}%, so nothing is "
                "compared. Check who serves whom, and that every impression is sent."
            )
        for kind, rate in result.rates.items():
            line = f"    {kind:11} {_rate(kind, rate, feed)}"
            if (difference := result.differences.get(kind)) and not result.mismatch:
                line += f", {difference.verdict}{_change(difference)}"
            yield line


def _rate(kind: str, rate: float, feed: Feed) -> str:
    if kind not in feed.numeric:
        return f"{100 * rate:.3g}%"
    return f"mean {rate:,.0f}" if rate >= 1000 else f"mean {rate:.4g}"


def _change(found: Change) -> str:
    if found.low is None:
        return ""
    size = "" if found.change is None else f" {found.change:+.1%}"
    high = "or more" if found.high is None else f"to {found.high:+.1%}"
    judgement = {True: ", which is better", False: ", which is worse", None: ""}[found.better]
    return f":{size} ({found.low:+.1%} {high}){judgement}"


def _span(ms: int) -> str:
    units = (f"{ms / unit:.3g} {name}" for name, unit in _UNITS_MS.items() if ms >= 2 * unit)
    return next(units, f"{ms // 1000} s")
