"""A `wide-deep` training step on one core, beside DeepCTR-Torch's WDL, at several table sizes.

    python -m benchmarks.training_step [--rounds N]

Both get the same rows, with the same eight fields hashed into one embedding table, as many dense
inputs, the same layers and the same minibatch. WDL runs the body of its own `fit` on ready-made
tensors, with AdaGrad as in its examples, and without its L2 penalty, which would slow it further.
freshrank runs all of `learn`: it also predicts each row before its label, crosses the features,
works out the dense inputs, and has a second head.
"""

import argparse
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import polars as pl
import torch

from benchmarks.rounds import interleave, per_cpu_second, print_table
from benchmarks.traffic import Traffic
from freshrank.config import Settings
from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Ragged, length, take
from freshrank.models.features import dense
from freshrank.models.features.fields import field_bags
from freshrank.models.registry import build_model
from freshrank.schema.events import tokens_of
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS, Batch, Operation, Schedule
from freshrank.schema.keys import key_of, keys_of

DEEP, HISTORY = DeepOptions(), Settings().history
OUR_STEPS, WDL_STEPS = 200, 20  # in a round
SMALL, LARGE, HUGE = 10_000, 1_000_000, 10_000_000


def latest_rows(traffic: Traffic, count: int) -> tuple[Batch, np.ndarray]:
    """The log's last rows, each with its user's sequences, and their labels."""
    log, batch = traffic.log, Batch.blank(count, HISTORY)
    rows = log.tail(count)
    earlier = log.head(-count).filter(pl.col("user").is_in(rows["user"].implode()))
    sequences = defaultdict(lambda: [deque(maxlen=HISTORY) for _ in range(3)])
    events = pl.concat([earlier, rows]).select("user", "item", "click", "dislike").iter_rows()
    for row, (user, item, click, dislike) in enumerate(events, -earlier.height):
        for kind, keys in enumerate(sequences[user] if row >= 0 else []):
            batch.views.history[row, kind, : len(keys)] = keys
        kind = DISLIKES if dislike else CLICKS if click else UNCLICKS
        sequences[user][kind].appendleft(key_of(str(item)))

    def tokens(side: str, table: pl.DataFrame) -> Ragged:
        return Ragged.of([tokens_of(side, one) for one in table.iter_rows(named=True)])

    items = traffic.items[rows["item"]].select(
        pl.col("author", "video_type", "upload_type").cast(str), pl.col("tags").str.split("|")
    )
    facts = batch.views.facts
    facts["user"], facts["ts"] = keys_of(rows["user"].cast(str)), rows["ts"]
    views = batch.views._replace(
        context=tokens("context", rows.select(pl.col("context.tab").cast(str))),
        profile=tokens("user", traffic.users[rows["user"]].drop("user")),
    )
    batch = Batch.of(views, keys_of(rows["item"].cast(str)), batch.position, tokens("item", items))
    return batch, rows.select("click", "dislike").to_numpy().astype(np.float32)


def ours(batch: Batch, labels: np.ndarray, table_rows: int) -> Callable[[], float]:
    deep = DeepOptions(embedding_rows=table_rows, max_minibatch=DEEP.minibatch)
    model = build_model(Settings(model="wide-deep", deep=deep), "cpu")
    count = OUR_STEPS * DEEP.minibatch
    actions = np.tile(np.int8([Operation.PREDICT, Operation.LEARN]), count)
    pieces = cycle(np.arange(length(batch)).reshape(-1, count))

    def run() -> float:
        rows = next(pieces)
        piece, logged = take(batch, rows), np.zeros((count, model.logged_width), np.float32)
        schedule = Schedule(actions, np.arange(count).repeat(2), labels[rows].repeat(2, 0))
        return per_cpu_second(count, lambda: model.learn(piece, logged, schedule))

    return run


def wdl(batch: Batch, labels: np.ndarray, table_rows: int) -> Callable[[], float]:
    # Its own would ask PyPI for the newest version, on import.
    sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import WDL

    count = WDL_STEPS * DEEP.minibatch
    bags = field_bags(batch, np.arange(count), table_rows, np.ones(3, bool))
    fields, columns = [], []
    for number, numbers in enumerate(np.arange(length(bags)).reshape(count, -1).T):
        own = take(bags, numbers)
        filled = np.arange(max(own.sizes.max(), 1)) < own.sizes[:, None]
        columns.append(np.zeros(filled.shape, np.float32))
        columns[-1][filled] = own.values
        field = SparseFeat(f"{number}", table_rows + 1, DEEP.embedding_size, embedding_name="all")
        fields.append(field if filled.shape[1] == 1 else VarLenSparseFeat(field, filled.shape[1]))
    inputs = torch.hstack([*map(torch.from_numpy, columns), torch.randn(count, dense.WIDTH)])
    fields.append(DenseFeat("dense", dense.WIDTH))
    model = WDL(fields, fields, DEEP.layers, l2_reg_linear=0, l2_reg_embedding=0)
    model.compile("adagrad", "binary_crossentropy")
    clicks = torch.from_numpy(labels[:count, CLICKS])

    def steps() -> None:
        for x, y in zip(inputs.split(DEEP.minibatch), clicks.split(DEEP.minibatch), strict=True):
            predicted = model(x).squeeze(-1)
            model.optim.zero_grad()
            model.loss_func(predicted, y, reduction="sum").backward()
            model.optim.step()

    return lambda: per_cpu_second(count, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    torch.set_num_threads(1)
    rows = latest_rows(Traffic(), (1 + min(rounds, 5)) * OUR_STEPS * DEEP.minibatch)
    contenders = {f"WDL, {size:,} rows": wdl(*rows, size) for size in (SMALL, LARGE)}
    peers = list(contenders)
    contenders |= {f"wide-deep, {size:,} rows": ours(*rows, size) for size in (SMALL, LARGE, HUGE)}
    for warm_up in contenders.values():
        warm_up()
    print_table("Examples per CPU second", interleave(contenders, rounds), *peers)


if __name__ == "__main__":
    main()
