"""Everything that is measured, kept for Prometheus and for the dashboard's curves."""

import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from freshrank.runtime.experiment_metrics import experiment_gauges
from freshrank.runtime.status import Status

MAX_POINTS = 600
_DELAYS_PER_POINT = 1000
_POINTS_APART_MS = 250
_DELAY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)

_GAUGES = {  # metric: its field of the status, and its help
    "lag_records": ("lag", "Event records not yet applied."),
    "open_impressions": ("open_impressions", "Impressions whose window is still open."),
    "log_loss": ("log_loss", "Of recent click predictions, each made before its label."),
    "relative_log_loss": ("relative_log_loss", "Over that of always predicting the click rate."),
    "served_calibration": ("served_calibration", "First places' served p_click over clicks."),
    "served_clicks": ("served_clicks", "The recent clicks on which served_calibration rests."),
    "items_with_attributes": ("items_with_attributes", "Their share of recently shown items."),
    "users_with_attributes": ("users_with_attributes", "Their share of recent impressions."),
    "join_rate": ("join_rate", "The share of recent feedback that met its impression."),
    "model_version": ("model_version", "The version that the trainer published last."),
    "partitions": ("partitions", "User partitions."),
    "live_partitions": ("live_partitions", "Partitions whose worker has reported lately."),
    "live_trainer": ("live_trainer", "1 if a trainer has reported lately."),
    "paused": ("paused", "1 while an operator has paused learning."),
    "held": ("held", "1 while the gate keeps a worse model from the workers."),
    "warm_up_impressions": ("warm_up_left", "Left before a changed model is served."),
    "click_outage": ("click_outage", "1 while impressions flow but clicks have stopped."),
}
_COUNTERS = {  # metric: its label, and its help
    "learned": ("kind", "Shown items and labels that were trained on."),
    "skipped": ("reason", "Events that were not learned."),
    "copied": ("cause", "Messages copied to their users' partitions."),
    "dead_letters": (None, "Records that could not be used."),
    "dropped_updates": (None, "Model updates left out for not being finite."),
    "drifts": (None, "Times that the click log-loss has risen markedly."),
}


class Point(msgspec.Struct, frozen=True):
    """One moment of the curves. The delays are medians since the point before."""

    at_ms: int
    reported_ms: int  # when the trainer last did, and so the time of its figures
    events: int
    lag: int
    log_loss: float | None
    calibration: dict[str, float]
    served_calibration: float | None
    feedback_to_list_s: float | None
    window_to_weights_s: float | None


class Clock:
    """A histogram of one of the two freshness delays, with its recent values for the curves."""

    def __init__(self, name: str, meaning: str, registry: CollectorRegistry) -> None:
        self._histogram = Histogram(name, meaning, buckets=_DELAY_BUCKETS_S, registry=registry)
        self._recent: deque[float] = deque(maxlen=_DELAYS_PER_POINT)

    def stop(self, started_ms: Iterable[float]) -> None:
        """Note delays that began at these wall times and end now."""
        now = time.time()
        for ms in started_ms:
            delay = max(now - ms / 1000, 0)  # another machine's clock may be ahead
            self._histogram.observe(delay)
            self._recent.append(delay)

    def pop_median(self) -> float | None:
        delays = [self._recent.popleft() for _ in range(len(self._recent))]
        return statistics.median(delays) if delays else None


class Metrics(Collector):
    """A process's Prometheus registry, with the latest `Status` and the dashboard's points."""

    def __init__(self, folder: Path) -> None:
        self.registry = registry = CollectorRegistry()
        self.status: Status | None = None
        self.points: deque[Point] = deque(maxlen=MAX_POINTS)
        self.feedback_to_list = Clock(
            "freshrank_feedback_to_list_seconds",
            "From feedback entering Kafka to the list that reflects it.",
            registry,
        )
        self.window_to_weights = Clock(
            "freshrank_window_to_weights_seconds",
            "From a closed window to weights that have learned it, on this worker.",
            registry,
        )
        self.served_version = Gauge(
            "freshrank_served_model_version", "The version this worker holds.", registry=registry
        )
        self.requests = Histogram(
            "freshrank_http_request_seconds",
            "Time to answer a request.",
            ["route", "status"],
            registry=registry,
        )
        self._folder = folder
        self._recorded_at = time.monotonic()
        self._totals: dict[tuple[str, str], int] = {}
        registry.register(self)
        ProcessCollector(registry=registry)

    def record(self, status: Status) -> None:
        """A rollback lowers the counts, which Prometheus would take for a restart from zero.
        So the counters add up the rises alone."""
        before = _counts(self.status) if self.status else {}
        self._totals = self._totals | {
            series: self._totals.get(series, 0) + max(count - before.get(series, 0), 0)
            for series, count in _counts(status).items()
        }
        self.status, self._recorded_at = status, time.monotonic()
        if self.points and 0 <= status.at_ms - self.points[-1].at_ms < _POINTS_APART_MS:
            return
        self.points.append(
            Point(
                status.at_ms,
                status.trainer_reported_ms,
                sum(count for (name, _), count in self._totals.items() if name == "learned"),
                status.lag,
                status.log_loss,
                status.calibration,
                status.served_calibration,
                self.feedback_to_list.pop_median(),
                self.window_to_weights.pop_median(),
            )
        )

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._recorded_at

    def collect(self) -> Iterator[Metric]:
        yield _gauge("state_bytes", "The size of this process's state folder.", self._disk_bytes())
        yield _gauge("status_age_seconds", "Since the deployment's figures were read.", self.age_s)
        status, totals = self.status, self._totals
        if status is None:
            return
        for name, (field, meaning) in _GAUGES.items():
            if (value := getattr(status, field)) is not None:
                yield _gauge(name, meaning, value)
        fall = 1 if status.click_fall is None else status.click_fall
        yield _gauge("click_fall", "After a sudden fall, the click rate over what it was.", fall)
        waited_s, noticed_ms = status.label_wait_ms / 1000, [n.at_ms for n in status.notices]
        yield _gauge("label_wait_seconds", "For late feedback, beyond the window.", waited_s)
        yield _gauge(
            "stalls", "Things that hold a role up; `status` names them.", len(status.stalls)
        )
        yield _gauge("misfits", "Inputs that do not fit; `status` names them.", len(status.misfits))
        yield _gauge(
            "last_notice_timestamp_seconds",
            "Of the last recovery or loss that `status` tells of, or 0.",
            max(noticed_ms, default=0) / 1000,
        )
        for name, (label, meaning) in _COUNTERS.items():
            family = CounterMetricFamily(f"freshrank_{name}", meaning, labels=_some(label))
            for (metric, value), count in totals.items():
                if metric == name:
                    family.add_metric(_some(value), count)
            yield family
        uniform, frequent = status.uniform_users, status.frequent_items
        users = {"uniform": uniform, "non_uniform": status.users - uniform}
        items = {"high": frequent, "low": status.items - frequent}
        yield _gauges("users", "Users with state.", "class", users)
        yield _gauges("items", "Items that the trainer tracks.", "class", items)
        yield _gauges("calibration", "Predicted over observed.", "head", status.calibration)
        yield _gauges("loss", "Of recent predictions of each kind.", "head", status.losses)
        stopped = dict.fromkeys(status.learned.actions, 0) | dict.fromkeys(status.stopped, 1)
        stopped["click"] = status.click_outage
        yield _gauges("feedback_stopped", "1 while none of a kind comes.", "kind", stopped)
        yield from experiment_gauges(status)

    def _disk_bytes(self) -> int:
        total = 0
        with suppress(FileNotFoundError):  # a partition that has just moved away
            for path in self._folder.rglob("*"):
                with suppress(FileNotFoundError):  # RocksDB replaces files as it compacts
                    total += path.stat().st_size
        return total


def _counts(status: Status) -> dict[tuple[str, str], int]:
    """By counter and label value."""
    learned = status.learned
    return {
        ("learned", "impression"): learned.impressions,
        **{("learned", kind): count for kind, count in learned.by_kind().items()},
        ("learned", "undo"): learned.undos,
        **{("skipped", reason): count for reason, count in status.skipped.items()},
        **{("copied", cause): count for cause, count in status.copied.items()},
        ("dead_letters", ""): status.dead_letters,
        ("dropped_updates", ""): status.dropped_updates,
        ("drifts", ""): status.drifts,
    }


def _some(label: str | None) -> list[str]:
    return [label] if label else []


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"freshrank_{name}", meaning, float(value))


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"freshrank_{name}", meaning, labels=[label])
    for value, number in values.items():
        family.add_metric([value], number)
    return family
