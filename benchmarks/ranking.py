"""Progressive validation of the rankers on the real logs in $FRESHRANK_DATA.

python benchmarks/ranking.py [MODEL ...]
"""

import os
import sys
import time
from pathlib import Path
from typing import get_args

from freshrank.config import load_settings
from freshrank.config.models import ModelName
from freshrank.inputs.files import read_attributes, read_log
from freshrank.replay.run import replay


def main() -> None:
    if "FRESHRANK_DATA" not in os.environ:
        sys.exit("Set FRESHRANK_DATA to the folder that holds kuairand/ and movielens/.")
    print(f"{'':22}click AUC  log-loss  mean p / rate  dislike AUC  log-loss  rows / CPU s")
    for name in ("movielens", "kuairand"):
        folder = Path(os.environ["FRESHRANK_DATA"], name)
        log, items = read_log(folder / "log.csv"), read_attributes(folder / "items.csv", "item")
        users = read_attributes(file, "user") if (file := folder / "users.csv").exists() else {}
        for model in sys.argv[1:] or get_args(ModelName):
            settings = load_settings(model=model, window="10s", learned_retrieval=False)
            started = time.process_time()
            result = replay(settings, log, items, users)
            speed = log.rows.height / (time.process_time() - started)
            click, dislike = result.click, result.dislike
            print(
                f"{name:11}{model:11}{click.auc:9.4f}{click.log_loss:10.4f}"
                f"{click.mean_p / click.rate:15.3f}{dislike.auc:13.4f}{dislike.log_loss:10.4f}"
                f"{speed:14.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
