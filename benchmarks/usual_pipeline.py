"""The peer: one Faust agent with a RocksDB Table, a join for each event, and River's FTRL.

    python -m benchmarks.usual_pipeline HOST:PORT PREFIX FOLDER

It is given every advantage that its design allows: attributes in memory, msgspec, a producer that
lingers, and the fewest table writes that a durable join needs. It keeps no user sequences, learns
clicks alone, ranks nothing, and promises only at-least-once. FOLDER holds items.csv and users.csv.
Every REPORT_EVERY messages it prints its count and the time.
"""

import logging
import math
import sys
import time
from collections import defaultdict, deque
from pathlib import Path

import faust
import msgspec
import polars as pl
from river import linear_model, optim

WINDOW_MS = 60_000
REPORT_EVERY = 1000


def tokens_by_id(file: Path) -> dict[str, list[str]]:
    tokens = {}
    for row in pl.read_csv(file, infer_schema=False).iter_rows(named=True):
        name = row.pop(file.stem.removesuffix("s"))
        if "duration_ms" in row:
            row["duration_ms"] = str(int(2 * math.log2(1 + int(row["duration_ms"]))))
        tokens[name] = [f"{field}={one}" for field in row for one in row[field].split("|")]
    return tokens


def main(address: str, prefix: str, folder: Path) -> None:
    items, users = tokens_by_id(folder / "items.csv"), tokens_by_id(folder / "users.csv")
    model = linear_model.LogisticRegression(optim.FTRLProximal(alpha=0.1, l1=0.05, l2=0.5))
    app = faust.App(
        f"{prefix}usual",
        broker=f"kafka://{address}",
        store="rocksdb://",
        datadir=folder / "faust",
        web_enabled=False,
        topic_partitions=8,
        broker_commit_livelock_soft_timeout=86_400,  # it idles during the others' turns
        producer_linger=0.1,
        producer_max_batch_size=256 * 1024,
    )
    names = [prefix + name for name in ("impressions", "clicks", "dislikes")]
    waiting = app.Table("waiting")  # by impression id; feedback may come first

    @app.agent(app.topic(*names, value_serializer="raw", key_serializer="raw"))
    async def join_and_learn(stream: faust.StreamT) -> None:
        windows, handled = defaultdict(deque), 0
        async for event in stream.events():
            message, source = msgspec.json.decode(event.value), event.message
            name = message.get("impression", message["id"])
            row = waiting.get(name) or {}
            if source.topic != names[0]:
                waiting[name] = row | {f"{source.topic} {message['item']}": True}
            else:
                waiting[name] = row | message
                window = windows[source.partition]
                window.append((message["ts"] + WINDOW_MS, name))
                while window[0][0] < message["ts"]:
                    _, name = window.popleft()
                    row = waiting[name]
                    del waiting[name]
                    user, tab = row["user"], row["context"]["tab"]
                    for item in row.get("items") or [row["item"]]:
                        words = [f"u{user}", f"i{item}", f"t{tab}", *items[item], *users[user]]
                        model.learn_one(dict.fromkeys(words, 1.0), f"{names[1]} {item}" in row)
            if handled % REPORT_EVERY == 0:
                print(handled, time.time(), file=sys.__stdout__, flush=True)
            handled += 1

    logging.disable(logging.WARNING)  # Faust's spinner would turn on every debug record
    faust.Worker(app, loglevel="error", quiet=True).execute_from_commandline()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
