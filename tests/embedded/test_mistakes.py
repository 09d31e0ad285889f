"""What a `Learner` does when it is interrupted, or given something other than was meant."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest

from freshrank import FreshrankError, InvalidEventError, Learner
from freshrank.core.training.trainer import Trainer
from tests.simulated_log import START_MS, report, simulated_log

LOG = simulated_log(300)
WAYS = {
    "learn": lambda learner: learner.learn(LOG),
    "advance": lambda learner: (report(learner, LOG), learner.advance(LOG["ts"].max() + 10**6)),
    "drain": lambda learner: (report(learner, LOG), learner.drain()),
}


@pytest.fixture
def while_training(monkeypatch):
    """Has something happen once, when events have been joined and are not yet learned."""
    learn, waiting = Trainer.learn, []

    def disturbed(self, examples):
        if waiting and len(examples.steps):
            waiting.pop()()
        return learn(self, examples)

    monkeypatch.setattr(Trainer, "learn", disturbed)
    stopping = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(number, signal.default_int_handler) for number in stopping]
    yield waiting.append
    after = list(map(signal.signal, stopping, before))
    assert after == [signal.default_int_handler] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("way", WAYS)
def test_an_interrupt_waits_for_the_call_and_loses_nothing(learner, while_training, way, number):
    while_training(lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt):
        WAYS[way](learner)
    learner.save("state")
    with Learner.load("state") as loaded:
        assert loaded.status().learned.impressions == LOG.height


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("disturbance", "error"),
    [
        (lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)], KeyboardInterrupt),
        (lambda: 1 / 0, ZeroDivisionError),
    ],
)
def test_a_learner_that_stopped_halfway_neither_learns_nor_replaces_a_save(
    learner, while_training, way, disturbance, error
):
    learner.save("state")
    while_training(disturbance)
    with pytest.raises(error):
        WAYS[way](learner)
    for call in (*WAYS.values(), Learner.drain, lambda own: own.save("state")):
        with pytest.raises(FreshrankError, match=f"{error.__name__} stopped this Learner"):
            call(learner)
    assert learner.rank("u1", ["new"]).items
    with Learner.load("state") as loaded:
        assert loaded.clock is None


def test_a_refused_log_and_a_failed_save_leave_it_whole_on_any_thread(learner, tmp_path):
    with ThreadPoolExecutor() as pool:
        pool.submit(learner.learn, LOG).result()
    with pytest.raises(FreshrankError, match="already learned"):
        learner.learn(LOG)
    (tmp_path / "file").touch()
    with pytest.raises(FreshrankError, match="cannot use"):
        learner.save(tmp_path / "file")
    later = LOG.with_columns(pl.col("ts") + 10**8)
    assert learner.learn(later).learned.impressions == 2 * LOG.height


def test_what_was_not_read_is_said_once(learner, caplog):
    log, users = LOG.with_columns(liked=1), pl.DataFrame({"user": ["u1"], "age": [30]})
    items = pl.DataFrame({"item": [1, 2], "tag": ["a", "b"]})  # the log's are i1 and i2
    for shift in (0, 10**8):
        learner.learn(log.with_columns(pl.col("ts") + shift), items=items, users=users)
    unused, unmatched, *_ = caplog.messages
    assert len(caplog.messages) == len(set(caplog.messages))
    assert "Unused columns: liked" in unused and "learn(log, context=" in unused
    assert "Only 0.0% of the shown items have attributes" in unmatched


def test_an_error_that_names_a_flag_gives_its_keyword(learner):
    with pytest.raises(FreshrankError, match=r'--column is Learner\(log={"columns"'):
        learner.learn(LOG.rename({"user": "uid"}))


@pytest.mark.parametrize("dtype", ["float32", "Float32"])
@pytest.mark.parametrize("name", ["user", "item", "ts"])
def test_ids_and_times_that_a_narrow_float_has_rounded_are_refused(learner, name, dtype):
    large = [2**24, 2**24 + 1]
    log = pd.DataFrame({"user": large, "item": large, "ts": [START_MS, START_MS + 1], "click": 1})
    with pytest.raises(FreshrankError, match=f"row 0: {name} is .*float .*rounded"):
        learner.learn(log.astype({name: dtype}))
    exact = log.assign(**{name: [1, 2], "context.size": 1e9})
    assert learner.learn(exact.astype({name: dtype, "context.size": dtype})).rows == 2


def test_a_frame_is_not_taken_for_the_ids_of_its_columns(learner):
    frame = pd.DataFrame({"item": ["a", "b"]})
    for call in (learner.rank, learner.impression):
        with pytest.raises(InvalidEventError, match="not a data frame"):
            call("ann", frame)


def test_the_empty_cells_of_pandas_are_left_out_of_attributes(learner):
    learner.item("a", {"price": pd.NA, "since": pd.NaT})
    assert not any(learner.shell.listings.saved()["a"].values())


@pytest.mark.parametrize("given", ["state", {"model": "ftrl"}])
def test_a_folder_or_a_dict_in_place_of_keywords_is_explained(given):
    with pytest.raises(FreshrankError, match=r"as keywords.*Learner\.load"):
        Learner(given)


@pytest.mark.parametrize("value", [{"id": 1}, np.ones((1, 4))], ids=["table", "matrix"])
def test_a_nested_attribute_is_refused_by_name(new_learner, value):
    with pytest.raises(InvalidEventError, match="`odd` is nested"):
        new_learner().item("a", {"tags": ["x"], "odd": value})
