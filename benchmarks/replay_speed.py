"""Rows per CPU second: a whole replay, beside Vowpal Wabbit's linear model.

    python -m benchmarks.replay_speed [--impressions 280000] [--log kuairand]

freshrank is timed from the files on: reading, join, features, state, model and metrics. VW is given
its lines ready-made, attributes joined in, and crosses nothing. From Python it predicts each row as
it is shown and learns it 10 s later, as freshrank does. Natively it reads a text file, and predicts
and learns each row in one go. Imports and compilation are not timed.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import vowpalwabbit

from benchmarks.real_logs import read_folder
from benchmarks.rounds import interleave, per_cpu_second, print_table
from benchmarks.traffic import FEEDBACK_DELAY_MS, Traffic
from freshrank.config import load_settings
from freshrank.messages import Attributes
from freshrank.replay.run import replay

VW_OPTIONS = "--quiet -b 22 --loss_function logistic --link logistic"
FROM_PYTHON, NATIVE = "VW from Python", "native VW"
WARM_UP = Traffic(impressions=5000, user_count=500, item_count=500, impressions_per_s=50)


def freshrank_replay(folder: Path, model: str) -> None:
    delay = f"{FEEDBACK_DELAY_MS}ms"
    replay(load_settings(model=model, window=delay, feedback_delay=delay), *read_folder(folder))


def vw_words(values: Attributes) -> str:
    words = []
    for name, value in values.items():
        if name == "duration_ms":
            value = int(2 * math.log2(1 + value))
        words += (f"{name}={one}" for one in (value if isinstance(value, list) else [value]))
    return " ".join(word.replace(" ", "_").replace(":", "_") for word in words)


class VowpalWabbit:
    def __init__(self, folder: Path, scratch: Path) -> None:
        log, *attributes = read_folder(folder)
        items, users = ({name: vw_words(one) for name, one in own.items()} for own in attributes)
        contexts = list(map(vw_words, log.contexts))
        rows = log.rows.sort("ts", maintain_order=True)
        self.lines = [
            f"|u {user} |i {item} |a {items.get(item, '')} "
            f"|p {users.get(user, '')} |c {contexts[context]}"
            for user, item, context in rows.select("user", "item", "context").iter_rows()
        ]
        self._labelled = [
            f"{2 * click - 1} {line}" for click, line in zip(rows["click"], self.lines, strict=True)
        ]
        self._times = rows["ts"].to_list()
        self._file = scratch / "log.vw"
        self._file.write_text("\n".join(self._labelled) + "\n")

    def from_python(self) -> None:
        model, known = vowpalwabbit.Workspace(VW_OPTIONS), 0
        for ts, line in zip(self._times, self.lines, strict=True):
            while self._times[known] + FEEDBACK_DELAY_MS <= ts:
                model.learn(self._labelled[known])
                known += 1
            model.predict(line)
        model.finish()

    def native(self) -> None:
        """Given a file, the constructor runs VW's own driver over it."""
        model = vowpalwabbit.Workspace(arg_list=[*VW_OPTIONS.split(), "-d", str(self._file)])
        assert model.get_weighted_examples() == len(self.lines)
        model.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", help="a folder in $FRESHRANK_DATA, in place of simulated traffic")
    parser.add_argument("--impressions", type=int, default=Traffic.impressions)
    parser.add_argument("--models", nargs="+", default=["ftrl", "wide-deep"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="freshrank-") as name:
        scratch = Path(name)
        if given.log:
            folder = Path(os.environ["FRESHRANK_DATA"]) / given.log
        else:
            folder = Traffic(given.impressions).write(scratch / "traffic")
        vw = VowpalWabbit(folder, scratch)
        work: dict[str, Callable[[], None]] = {FROM_PYTHON: vw.from_python, NATIVE: vw.native}
        for model in given.models:
            freshrank_replay(WARM_UP.write(scratch / "warm-up"), model)
            work[f"`{model}`"] = partial(freshrank_replay, folder, model)
        timed = {name: partial(per_cpu_second, len(vw.lines), one) for name, one in work.items()}
        print_table("Rows per CPU second", interleave(timed, given.rounds), FROM_PYTHON, NATIVE)


if __name__ == "__main__":
    main()
