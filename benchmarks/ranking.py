"""Progressive validation of the rankers on the real logs in $FRESHRANK_DATA.

python -m benchmarks.ranking [MODEL ...] [--log kuairand] [--seed 0]
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import get_args

from benchmarks.real_logs import read_folder
from freshrank.config import load_settings
from freshrank.config.models import ModelName
from freshrank.replay.run import replay

LOGS = "movielens", "kuairand", "ranklens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=get_args(ModelName))
    parser.add_argument("--log", action="append", choices=LOGS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if "FRESHRANK_DATA" not in os.environ:
        sys.exit(f"Set FRESHRANK_DATA to the folder that holds {', '.join(LOGS)}.")
    print(f"{'':22}click AUC  log-loss  mean p / rate  dislike AUC  log-loss  rows / CPU s")
    for name in args.log or LOGS:
        files = read_folder(Path(os.environ["FRESHRANK_DATA"], name))
        for model in args.models:
            settings = load_settings(model=model, window="10s", seed=args.seed)
            started = time.process_time()
            result = replay(settings, *files)
            speed = result.rows / (time.process_time() - started)
            click, dislike = result.click, result.dislike
            of_dislikes = f"{dislike.auc:13.4f}{dislike.log_loss:10.4f}" if dislike.rate else ""
            print(
                f"{name:11}{model:11}{click.auc:9.4f}{click.log_loss:10.5f}"
                f"{click.mean_p / click.rate:15.3f}{of_dislikes:23}{speed:14.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
